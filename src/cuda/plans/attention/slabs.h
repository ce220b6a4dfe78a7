// Cuts a backward pass into slabs whose dS fits the scratch.
#pragma once

#include <array>

#include "cuda/kernels/attention/work.h"

namespace trueattn::cuda {

class Slabs {
 public:
  // A single slab.
  explicit Slabs(const Problem& p);

  // What the main kernel's blocks are like, and how many of them run at once.
  struct Blocks {
    int heads, keys, resident;
  };

  // A slab has at least one block, whose dS grows with T alone and may pass `scratch_bytes`.
  Slabs(const Problem& p, const Operand& d_bias, Blocks blocks, i64 scratch_bytes);

  i64 count() const;

  // For the same entries and heads, slabs come in the order of their keys. The first is largest.
  Slab at(i64 number) const;

 private:
  static constexpr int kHeadAxis = kMaxBatchAxes, kKeyAxis = kHeadAxis + 1, kAxes = kKeyAxis + 1;

  std::array<i64, kAxes> total_{}, size_{};
};

// Where a slab stands among those that add to the same elements of `d_bias`.
bool starts_sum(const Slab& slab, const Operand& d_bias);
bool ends_sum(const Slab& slab, const Operand& d_bias, const Problem& p);

}  // namespace trueattn::cuda
