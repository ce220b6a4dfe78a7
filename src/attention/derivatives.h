// What a pass differentiates.
#pragma once

#include <span>

#include "formulas/attention/problem.h"

namespace trueattn {

// The forward pass has neither. With gradients there is one direction at most.
struct Derivatives {
  const Gradients* gradients = nullptr;
  std::span<const Tangents> directions{};

  int order() const { return static_cast<int>(directions.size()); }
};

}  // namespace trueattn
