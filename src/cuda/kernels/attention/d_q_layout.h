// The buffer in which dQ is summed over the key tiles.
#pragma once

#include "cuda/kernels/attention/tile_grid.h"

namespace trueattn::cuda {

// Counts the heads of all entries, or of all packs, in row-major order.
TRUEATTN_INLINE i64 flat_head_of(const Problem& p, const Entry& b, int head) {
  const BatchIndex pack{{b.at[0], b.at[1], b.at[2], 0}};
  return (b.packed ? p.batch.packs().flat(pack) : p.batch.flat(b)) * p.heads + head;
}

// A head's sums are cut into blocks of `rows` x `columns`, each with a semaphore: zero until the
// block has been written, so that nothing else needs zeroing. A block is contiguous and in the
// order of registers, [row / 16][column / 8][lane][4]. The last ends with the last query's strip.
struct DqAccumulator {
  static constexpr int kStrip = 16;

  void* values;
  int* semaphores;
  int rows, columns;                      // Multiples of 16 and of 32.
  int row_blocks, column_blocks, strips;  // Those of rows count the slots of a TileGrid.

  template <class Real>
  TRUEATTN_INLINE Real* strip(i64 flat_head, const Entry& b, int first_row,
                              int column_block) const {
    const i64 place = (flat_head * column_blocks + column_block) * strips +
                      first_query_slot(b, kStrip) + first_row / kStrip;
    return static_cast<Real*>(values) + place * kStrip * columns;
  }

  TRUEATTN_INLINE int* semaphore(i64 flat_head, const Entry& b, int row_block,
                                 int column_block) const {
    return semaphores + (flat_head * column_blocks + column_block) * row_blocks +
           first_query_slot(b, rows) + row_block;
  }
};

struct FinishDqParameters {
  Problem problem;
  Operand d_q;
  DqAccumulator sums;
  TileGrid strips;
};

}  // namespace trueattn::cuda
