// How a problem is cut into launches, and a launch into blocks.
#pragma once

#include "common/problem.h"

namespace trueattn::cuda {

struct TileShape {
  int queries, keys;
};

// How many of a block's warps stand above each other when they share a matrix. Parts as square as
// can be load the fewest operands. 0 if it does not split into multiples of 16.
TRUEATTN_INLINE constexpr int warps_down(int rows, int columns, int warps) {
  int best = 0;
  int best_edges = rows + columns + 1;
  for (int down = warps; down > 0; down /= 2) {
    const int across = warps / down;
    if (rows % (16 * down) != 0 || columns % (16 * across) != 0) continue;
    if (rows / down + columns / across >= best_edges) continue;
    best = down;
    best_edges = rows / down + columns / across;
  }
  return best;
}

// A box of batch entries, query heads and keys. It holds all of their queries.
struct Chunk {
  BatchIndex first_entry;
  BatchShape batch;
  int first_head, heads;
  int first_key, keys;

  // The problem's index of the entry that has this index in the chunk.
  TRUEATTN_INLINE BatchIndex in_problem(BatchIndex local) const {
    for (int axis = 0; axis < kMaxBatchAxes; ++axis) local.at[axis] += first_entry.at[axis];
    return local;
  }
};

// All counted from the chunk's first.
struct WorkItem {
  int entry;  // In row-major order.
  int unit;   // A run of query heads.
  int tile;
};

// Numbers the blocks of a launch. A unit's tiles come in order, and so do a tile's units.
struct WorkOrder {
  int entries, units, tiles;
  // This many units take turns. More of them keep a unit's tiles from waiting for each other, fewer
  // keep its operands in L2.
  int interleaved;
  bool entries_first;  // So that entries which share a bias read it at about the same time.

  TRUEATTN_INLINE i64 count() const { return i64{entries} * units * tiles; }

  TRUEATTN_INLINE WorkItem at(int number) const {
    const int first = number / (interleaved * tiles) * interleaved;
    const int taking_turns = lesser(interleaved, entries * units - first);
    const int rest = number - first * tiles;
    const int flat = first + rest % taking_turns;
    const int tile = rest / taking_turns;
    if (entries_first) return {flat % entries, flat / entries, tile};
    return {flat / units, flat % units, tile};
  }
};

}  // namespace trueattn::cuda
