// What the plans and the kernels of the tangent passes agree on. Their formulas are in tangent.inl.
#pragma once

#include "formulas/attention/score.h"

namespace trueattn {

// The derivatives of a score function beyond its slope. It moves as its tables do along a
// direction.
struct HigherDerivative {
  static constexpr int kCurvature = 0;
  static constexpr int kMotion = 1;                                // One for each direction.
  static constexpr int kMotionOfSlope = kMotion + kMaxDirections;  // Likewise.
  static constexpr int kSecondMotion = kMotionOfSlope + kMaxDirections;
  static constexpr int kCount = kSecondMotion + 1;
};

// What multiplies a share of the tables' gradient. The backward pass has only the first kind.
struct ShareWeight {
  static constexpr int kOfLogit = 0;   // dS, or its tangent.
  static constexpr int kOfSlope = 1;   // dS times the score's tangent.
  static constexpr int kOfMotion = 2;  // dS.
  static constexpr int kCount = 3;
};

}  // namespace trueattn
