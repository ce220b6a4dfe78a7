// How a problem is cut into launches, and a launch into blocks.
#pragma once

#include "formulas/attention/problem.h"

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

// A BatchIndex in 32 bits, which launches never pass. It halves the cost of every offset.
struct BatchIndex32 {
  u32 at[kMaxBatchAxes];

  // The one that comes `flat`-th in row-major order.
  TRUEATTN_INLINE static BatchIndex32 of(const BatchShape& batch, u32 flat) {
    const auto size = [&](int axis) { return static_cast<u32>(batch.size[axis]); };
    if (flat < size(3)) return {{0, 0, 0, flat}};
    const u32 third = flat / size(3);
    const u32 second = third / size(2);
    return {{second / size(1), second % size(1), third % size(2), flat % size(3)}};
  }

  // NOLINTNEXTLINE(google-explicit-constructor)
  TRUEATTN_INLINE operator BatchIndex() const { return {{at[0], at[1], at[2], at[3]}}; }
};

// A box of batch entries, query heads and keys. It holds all of their queries.
struct Slab {
  BatchIndex first_entry;
  BatchShape batch;
  int first_head, heads;
  int first_key, keys;

  // The problem's index of the entry that has this index in the slab.
  TRUEATTN_INLINE BatchIndex in_problem(BatchIndex local) const {
    for (int axis = 0; axis < kMaxBatchAxes; ++axis) local.at[axis] += first_entry.at[axis];
    return local;
  }
  TRUEATTN_INLINE BatchIndex32 in_problem(BatchIndex32 local) const {
    for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
      local.at[axis] += static_cast<u32>(first_entry.at[axis]);
    }
    return local;
  }
};

// All counted from the slab's first.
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

  TRUEATTN_INLINE WorkItem at(u32 number) const {
    const u32 first = number / (interleaved * tiles) * interleaved;
    const u32 taking_turns = lesser<u32>(interleaved, entries * units - first);
    const u32 rest = number - first * tiles;
    const u32 flat = first + rest % taking_turns;
    const u32 inner_count = entries_first ? entries : units;
    const auto inner = static_cast<int>(flat % inner_count);
    const auto outer = static_cast<int>(flat / inner_count);
    return {entries_first ? inner : outer, entries_first ? outer : inner,
            static_cast<int>(rest / taking_turns)};
  }
};

}  // namespace trueattn::cuda
