#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "support/reference.h"

namespace trueattn::testing {
namespace {

// Of the error's norm, relative to the norm of the result or of its terms.
double tolerance(DType type) {
  constexpr std::array<double, 4> kByType = {5e-3, 7e-4, 5e-6, 1e-13};
  return kByType[static_cast<int>(type)];
}

void expect_close_lse(const std::vector<double>& got, const std::vector<double>& exact,
                      double allowed) {
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == exact[i]) continue;
    ASSERT_TRUE(std::isfinite(exact[i]))
        << "element " << i << " is " << got[i] << ", not " << exact[i];
    ASSERT_NEAR(got[i], exact[i], 10 * allowed * (1 + std::abs(exact[i]))) << "element " << i;
  }
}

void expect_close(const std::vector<double>& got, const Exact& exact, double allowed) {
  double error = 0;
  double size = 0;
  double peak = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    const double square = std::max(exact.values[i] * exact.values[i], exact.squares[i]);
    error += std::pow(got[i] - exact.values[i], 2);
    size += square;
    peak = std::max(peak, std::sqrt(square));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    // What no term reaches, such as the gradient of padding, is exactly 0.
    ASSERT_NEAR(got[i], exact.values[i], exact.squares[i] == 0 ? 0 : 4 * allowed * peak)
        << "element " << i;
  }
  EXPECT_LE(std::sqrt(error), allowed * std::sqrt(size) * (got.size() < 64 ? 2 : 1));
}

}  // namespace

void expect_matches_reference(const Case& problem, const Arrays& results) {
  expect_matches(reference(problem), problem, results);
}

void expect_matches(const Reference& expected, const Case& problem, const Arrays& results) {
  SCOPED_TRACE(describe(problem));
  for (const auto& [name, array] : results) EXPECT_TRUE(array.gaps_are_untouched()) << name;
  for (const auto& [name, exact] : expected) {
    SCOPED_TRACE(name);
    const Array& got = results.at(name);
    // The reference's derivatives are differences.
    const double least = name.starts_with("tt_") ? 1e-6 : name.starts_with("t_") ? 1e-8 : 0;
    if (name.ends_with("lse")) {
      expect_close_lse(got.values(), exact.values, std::max(least, tolerance(got.type)));
    } else {
      expect_close(got.values(), exact,
                   std::max({least, tolerance(problem.type()), tolerance(got.type)}));
    }
  }
}

void expect_same_bits(const Arrays& first, const Arrays& second) {
  ASSERT_EQ(first.size(), second.size());
  for (const auto& [name, array] : first) {
    EXPECT_TRUE(array.storage == second.at(name).storage) << name << " differs";
  }
}

}  // namespace trueattn::testing
