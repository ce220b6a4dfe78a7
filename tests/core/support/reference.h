// Attention by the plain formula in float64. It shares no logic with the library.
#pragma once

#include "support/cases.h"

namespace trueattn::testing {

struct Exact {
  std::vector<double> values;  // In row-major order.
  // The squares of the terms that each value sums. Errors scale with these, as a sum may cancel.
  std::vector<double> squares;
};

// out, lse and the gradients that the Case asks for.
using Reference = std::map<std::string, Exact>;
Reference reference(const Case& problem);

// Each records a GoogleTest failure that describes the problem.
void expect_matches_reference(const Case& problem, const Arrays& results);
void expect_matches(const Reference& expected, const Case& problem, const Arrays& results);
void expect_same_bits(const Arrays& first, const Arrays& second);

}  // namespace trueattn::testing
