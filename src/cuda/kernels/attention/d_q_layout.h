// The buffer in which dQ is summed over the key tiles.
#pragma once

#include "formulas/attention/problem.h"

namespace trueattn::cuda {

// Counts the heads of all entries in row-major order.
TRUEATTN_INLINE i64 flat_head_of(const Problem& p, const BatchIndex& b, int head) {
  i64 entry = 0;
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) entry = entry * p.batch.size[axis] + b.at[axis];
  return entry * p.heads + head;
}

// A head's sums are cut into blocks of `rows` x `columns`, each with a semaphore: zero until the
// block has been written, so that nothing else needs zeroing. A block is contiguous and in the
// order of registers, [row / 16][column / 8][lane][4]. The last ends with the last query's strip.
struct DqAccumulator {
  static constexpr int kStrip = 16;

  void* values;
  int* semaphores;
  int rows, columns;  // Multiples of 16 and of 32.
  int row_blocks, column_blocks, strips;

  template <class Real>
  TRUEATTN_INLINE Real* strip(i64 flat_head, int first_row, int column_block) const {
    const i64 place = (flat_head * column_blocks + column_block) * strips + first_row / kStrip;
    return static_cast<Real*>(values) + place * kStrip * columns;
  }

  TRUEATTN_INLINE int* semaphore(i64 flat_head, int row_block, int column_block) const {
    return semaphores + (flat_head * column_blocks + column_block) * row_blocks + row_block;
  }
};

struct FinishDqParameters {
  Problem problem;
  Operand d_q;
  DqAccumulator sums;
};

}  // namespace trueattn::cuda
