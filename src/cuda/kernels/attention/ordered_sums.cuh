// Sums that several blocks add to, one after another in a fixed order.
//
// Blocks get their work by ticket and wait only for lower tickets. Those have started, whatever
// order the GPU starts blocks in, so none waits for ever.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/tiles/fragment_store.cuh"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {

// One thread of each block calls it once. The last one readies the counter for the next launch.
TRUEATTN_DEVICE int draw_ticket(int* tickets) {
  const int ticket = ptx::fetch_add(tickets, 1);
  if (ticket == ptx::block_count() - 1) ptx::store_global(tickets, 0);
  return ticket;
}

// Other threads may go on after a barrier with the caller.
TRUEATTN_DEVICE void semaphore_wait(const int* semaphore, int turn) {
  while (ptx::load_acquire(semaphore) != turn) ptx::sleep(20);
}

// A block's place among those of a launch that share its tile of d_k or d_v.
struct Turn {
  int rank, count;
  bool first, last;  // Of all launches.
};

// `head` is the problem's index of the block's first. Ranks follow the order of tickets.
TRUEATTN_DEVICE Turn turn_at(const Operand& gradient, const BackwardArguments& a,
                             const BatchIndex& b, int head, int heads_per_block) {
  const Slab& slab = a.slab;
  const int sharing = gradient.stride[1] == 0 ? a.problem.heads : a.problem.group_size();
  const int group_begin = head / sharing * sharing;
  const int begin = greater(group_begin, slab.first_head);
  const int end = lesser(group_begin + sharing, slab.first_head + slab.heads);
  const int unit = (head - begin) / heads_per_block;
  const int units = (end - begin) / heads_per_block;
  Turn turn{0, 1, head == group_begin, head + heads_per_block == group_begin + sharing};
  repeat<kMaxBatchAxes>([&](int axis) {
    if (gradient.batch_stride[axis] != 0) return;
    const auto size = static_cast<int>(slab.batch.size[axis]);
    turn.rank = turn.rank * size + static_cast<int>(b.at[axis] - slab.first_entry.at[axis]);
    turn.count *= size;
    turn.first = turn.first && b.at[axis] == 0;
    turn.last = turn.last && b.at[axis] == a.problem.batch.size[axis] - 1;
  });
  turn.rank = a.order.entries_first ? unit * turn.count + turn.rank : turn.rank * units + unit;
  turn.count *= units;
  return turn;
}

// Where a warp's fragment of d_k or d_v belongs.
struct KeyGradientPlace {
  Entry b;
  int head, heads_per_block;  // The block's query heads.
  int first_key, first_column;
  int columns;  // Of the whole gradient.
};

// Adds the sum of the earlier turns to the fragment, and passes the result on unless it is final.
template <class F>
TRUEATTN_DEVICE void add_in_turn(F& part, const KeyGradientSums& shared, Turn turn, int kv_head,
                                 const KeyGradientPlace& at, const Problem& p) {
  using Real = typename F::Real;
  constexpr int kCell = KeyGradientSums::kCell;
  const int cell = first_key_slot(p, at.b, kCell) + at.first_key / kCell;
  int* const semaphore =
      element<int>(shared.semaphores, at.b, kv_head, cell, at.first_column / kCell);
  if (turn.rank > 0 && ptx::lane_index() == 0) semaphore_wait(semaphore, turn.rank);
  ptx::sync_warp();
  const auto for_each_sum = [&](auto body) {
    repeat<F::kRowSlots>([&](int r) {
      const int key = at.first_key + F::row(r);
      if (key >= at.b.keys.count) return;
      Real* const row = element<Real>(shared.sums, at.b, kv_head, key) + at.first_column;
      repeat<F::kColumnSlots / 2>([&](int n) {
        if (at.first_column + F::column(2 * n) >= at.columns) return;
        body(row + F::column(2 * n), part.at(r, 2 * n), part.at(r, 2 * n + 1));
      });
    });
  };
  if (!turn.first) {
    for_each_sum([](const Real* sums, Real& x, Real& y) {
      const auto earlier = ptx::load_from_l2<Packed<Real, 2>>(sums);
      x += earlier[0];
      y += earlier[1];
    });
  }
  if (!turn.last) {
    for_each_sum([](Real* sums, Real x, Real y) {
      ptx::store_global(sums, Packed<Real, 2>{{x, y}});
    });
  }
  ptx::sync_warp();
  if (ptx::lane_index() == 0) ptx::store_release(semaphore, (turn.rank + 1) % turn.count);
}

// Multiplies a warp's fragment of d_k or d_v by `factor`, zeroes its padding, sums it with those
// of the blocks that share it, and stores it. Every block calls it, even one that saw no query.
template <DType Type, bool Vectors, class F>
TRUEATTN_DEVICE void store_key_gradient(F& part, typename F::Real factor, const Operand& gradient,
                                        const KeyGradientSums& shared, const BackwardArguments& a,
                                        const KeyGradientPlace& at) {
  using Real = typename F::Real;
  const Problem& p = a.problem;
  if (!gradient.present || at.first_key >= at.b.keys.count || at.first_column >= at.columns) return;
  const KeySource keys(p, at.b, at.head);
  const int real_keys = EntryRanges(p, at.b).kv_len - at.first_key;
  part.transform([&](Real x, int r) { return F::row(r) < real_keys ? x * factor : 0; });
  if (shared.sums.present) {
    const Turn turn = turn_at(gradient, a, at.b, at.head, at.heads_per_block);
    add_in_turn(part, shared, turn, keys.head, at, p);
    if (!turn.last) return;
  }
  const auto row_address = [&](int r) {
    const int key = at.first_key + F::row(r);
    return key < at.b.keys.count
               ? keys.row<StoredOf<Type>>(gradient, key) + at.first_column * gradient.stride[2]
               : nullptr;
  };
  store_fragment<Type, Vectors>(part, row_address, at.columns - at.first_column,
                                gradient.stride[2]);
}

}  // namespace trueattn::cuda
