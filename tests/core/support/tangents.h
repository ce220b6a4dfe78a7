// Directions for test problems, and their derivatives by differences of the reference.
//
// A problem with directions has further results. The name of a derivative along the first starts
// with "t_", and that of a second derivative of the outputs, along both, with "tt_".
#pragma once

#include "support/reference.h"

namespace trueattn::testing {

// Noise that follows from each element's value, so that a packed problem moves as its padded form
// does. Where the value is not finite it is NaN.
Array tangent_of(const Case& problem, const std::string& name, size_t direction);

// It may also train ALiBi's slopes, and make the scale a tensor.
void add_random_directions(Case& problem, Random& random);

// The reference is evaluated up to seven times, so these problems are small.
inline Choices choices_with_tangents() {
  Choices choices;
  choices.lengths = {1, 3, 17, 48, 65, 130, 259};
  choices.dims = {8, 20, 32, 64, 96, 192};
  choices.most_work = 3e6;
  choices.functions = 0.4;
  choices.tangents = true;
  return choices;
}

void add_reference_tangents(const Case& problem, Reference& results);

}  // namespace trueattn::testing
