// Cuts a backward pass into chunks whose dS fits the scratch.
#pragma once

#include <array>

#include "cuda/kernels/attention/work.h"

namespace trueattn::cuda {

class Chunking {
 public:
  // A single chunk.
  explicit Chunking(const Problem& p);

  // What the main kernel's blocks are like, and how many of them run at once.
  struct Blocks {
    int heads, keys, resident;
  };

  // A chunk has at least one block, whose dS grows with T alone and may pass `scratch_bytes`.
  Chunking(const Problem& p, const Operand& d_bias, Blocks blocks, i64 scratch_bytes);

  i64 count() const;

  // For the same entries and heads, chunks come in the order of their keys. The first is largest.
  Chunk at(i64 number) const;

 private:
  static constexpr int kHeadAxis = kMaxBatchAxes, kKeyAxis = kHeadAxis + 1, kAxes = kKeyAxis + 1;

  std::array<i64, kAxes> total_{}, size_{};
};

// Where a chunk stands among those that add to the same elements of `d_bias`.
bool starts_sum(const Chunk& chunk, const Operand& d_bias);
bool ends_sum(const Chunk& chunk, const Operand& d_bias, const Problem& p);

}  // namespace trueattn::cuda
