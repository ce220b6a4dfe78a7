// Score and mask functions for test problems, and their values by the plain definition.
#pragma once

#include "support/cases.h"

namespace trueattn::testing {

// Each appends to the problem's list, and returns the new expression's place.
int64_t add_expression(Case& problem, int64_t operation, int64_t x = 0, int64_t y = 0,
                       int64_t z = 0);
int64_t add_real(Case& problem, double value);

// Their values are moderate and their indices in range, and rounding moves no pair over an edge.
void add_random_functions(Case& problem, Random& random);

// The reference takes long for each pair, so these problems have few.
inline Choices choices_with_functions() {
  Choices choices;
  choices.dims = {8, 32, 32, 40, 64};
  choices.most_work = 5e6;
  choices.functions = 1;
  return choices;
}

struct FunctionValues {
  bool is_visible = true;
  double logit, slope = 1;
  std::map<int64_t, double> by_element;  // Derivatives by the real tables.
};

// It knows the operations that `add_random_functions` uses.
FunctionValues evaluate_functions(const Case& problem, const Shape& b, int64_t entry, int64_t head,
                                  int64_t position, int64_t key, double score);

}  // namespace trueattn::testing
