// The tile table. A shape follows from the head sizes and the options, never from lengths or
// timings, so a new length compiles nothing and changes no bits.
#pragma once

#include <optional>

#include "cuda/kernels/attention/hopper/layout.h"
#include "formulas/attention/problem.h"

namespace trueattn::cuda::hopper {

constexpr int kWidestHead = 256;

struct ForwardShape {
  Shape shape;
  int value_stages;
};

struct BackwardShape {
  Shape shape;
  ScoreUses uses;
};

// These are empty if nothing fits in that much shared memory.
std::optional<ForwardShape> choose_forward_shape(const Problem& p, int shared_bytes);
std::optional<BackwardShape> choose_backward_shape(const Problem& p, const Gradients& gradients,
                                                   int shared_bytes);

}  // namespace trueattn::cuda::hopper
