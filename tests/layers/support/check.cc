#include <gtest/gtest.h>

#include <cmath>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

constexpr double kSumTypeUnits = 8;

struct Format {
  int fraction_bits, least_exponent;
  double largest;
};

Format format_of(DType type) {
  switch (type) {
    case DType::kBFloat16:
      return {7, -126, 0x1.fep127};
    case DType::kFloat16:
      return {10, -14, 65504};
    case DType::kFloat32:
      return {23, -126, 0x1.fffffep127};
    default:
      return {52, -1022, std::numeric_limits<double>::max()};
  }
}

bool is_close(double got, Exact exact, DType type, DType sums) {
  if (type > DType::kFloat64) return got == exact.value;
  if (std::isnan(exact.value)) return std::isnan(got);
  if (got == exact.value) return true;
  if (std::isinf(got)) return exact.value * std::copysign(1, got) > format_of(type).largest;
  if (std::isinf(exact.value)) return false;
  // A subnormal exponential is off by half a unit, here as in the reference, and GELU's slope
  // multiplies it by up to 2,300.
  const double error = kSumTypeUnits * std::ldexp(exact.scale, -format_of(sums).fraction_bits) +
                       2300 * unit_in_last_place(sums, 0);
  return std::abs(got - exact.value) <= unit_in_last_place(type, exact.value) / 2 + error;
}

void expect_close(const Array& array, const std::vector<Exact>& expected, DType sums) {
  const std::vector<double> values = array.values();
  ASSERT_EQ(values.size(), expected.size());
  for (size_t i = 0; i < values.size(); ++i) {
    ASSERT_TRUE(is_close(values[i], expected[i], array.type, sums))
        << "element " << i << " is " << ::testing::PrintToString(values[i]) << "; expected "
        << ::testing::PrintToString(expected[i].value) << ", off by "
        << values[i] - expected[i].value << " at scale " << expected[i].scale;
  }
}

}  // namespace

double unit_in_last_place(DType type, double value) {
  const Format format = format_of(type);
  const int exponent = value == 0 ? format.least_exponent : std::ilogb(value);
  return std::ldexp(1, std::max(exponent, format.least_exponent) - format.fraction_bits);
}

void check(const LayerCase& layer, const std::function<void(const Arrays&)>& inspect) {
  check(layer, reference(layer), inspect);
}

void check(const LayerCase& layer, const Expected& expected,
           const std::function<void(const Arrays&)>& inspect) {
  SCOPED_TRACE(describe(layer));
  const DType sums = sum_type(layer.arrays.at(layer.arrays.contains("x") ? "x" : "logits").type);
  for_each_machine([&](const Runner& first, const Runner& second) {
    const Arrays results = first(layer);
    const Arrays again = second(layer);
    for (const auto& [name, array] : results) {
      SCOPED_TRACE(name);
      EXPECT_TRUE(array.storage == again.at(name).storage) << "the bits differ between two runs";
      EXPECT_TRUE(array.gaps_are_untouched());
      if (expected.contains(name)) {
        expect_close(array, expected.at(name), sums);
      } else if (name != "row_stats") {
        EXPECT_TRUE(array.storage == layer.arrays.at(name).storage) << "an input was changed";
      }
    }
    if (inspect) inspect(results);
  });
}

}  // namespace trueattn::testing
