#include "cuda/plans/attention/slabs.h"

#include <algorithm>

#include "cuda/plans/attention/layouts.h"

namespace trueattn::cuda {
namespace {

// How many of `total` steps a slab should take, `most` at most, if each is `blocks` blocks. A
// launch lasts a whole number of waves of blocks, and costs about a quarter of one more.
i64 best_steps(i64 total, i64 most, i64 blocks, int resident) {
  constexpr i64 kTries = 32;
  const auto launch_cost = [&](i64 steps) {
    return steps == 0 ? 0 : 4 * ceil_div(steps * blocks, resident) + 1;
  };
  const auto cost = [&](i64 steps) {
    return total / steps * launch_cost(steps) + launch_cost(total % steps);
  };
  i64 best = most;
  for (i64 steps = most - 1; steps > greater<i64>(most - kTries, 0); --steps) {
    if (cost(steps) < cost(best)) best = steps;
  }
  return best;
}

}  // namespace

Slabs::Slabs(const Problem& p) {
  std::copy_n(p.batch.size, kMaxBatchAxes, total_.begin());
  total_[kHeadAxis] = p.heads;
  total_[kKeyAxis] = p.kv_len;
  size_ = total_;
}

Slabs::Slabs(const Problem& p, const Operand& d_bias, Blocks blocks, i64 scratch_bytes) : Slabs(p) {
  size_.fill(1);
  size_[kHeadAxis] = blocks.heads;
  const i64 key_bytes = i64{p.q_len} * blocks.heads * size_of(p.q.type);
  const i64 pitch = round_up(p.kv_len, piece_elements(p.q.type));
  const i64 key_tiles = ceil_div(p.kv_len, blocks.keys);
  if (pitch > scratch_bytes / key_bytes) {
    const i64 most = greater<i64>(scratch_bytes / key_bytes / blocks.keys, 1);
    size_[kKeyAxis] = best_steps(key_tiles, most, 1, blocks.resident) * blocks.keys;
    return;
  }
  size_[kKeyAxis] = p.kv_len;

  // Summed axes fill up first: a sum that one slab completes needs no partial sums in memory.
  std::array<int, kKeyAxis> axes{kHeadAxis, 3, 2, 1, 0};
  const auto is_summed = [&](int axis) {
    return (axis == kHeadAxis ? d_bias.stride[0] : d_bias.batch_stride[axis]) == 0;
  };
  i64 room = scratch_bytes / (pitch * key_bytes);
  i64 blocks_so_far = key_tiles;
  for (const bool summed : {true, false}) {
    for (const int axis : axes) {
      if (is_summed(axis) != summed) continue;
      const i64 steps = total_[axis] / size_[axis];
      if (steps > room) {
        size_[axis] *= best_steps(steps, room, blocks_so_far, blocks.resident);
        return;
      }
      size_[axis] = total_[axis];
      room /= steps;
      blocks_so_far *= steps;
    }
  }
}

i64 Slabs::count() const {
  i64 count = 1;
  for (int axis = 0; axis < kAxes; ++axis) count *= ceil_div(total_[axis], size_[axis]);
  return count;
}

Slab Slabs::at(i64 number) const {
  std::array<i64, kAxes> first{};
  std::array<i64, kAxes> size{};
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    const i64 along = ceil_div(total_[axis], size_[axis]);
    first[axis] = number % along * size_[axis];
    size[axis] = lesser(size_[axis], total_[axis] - first[axis]);
    number /= along;
  }
  Slab slab{{},
            {},
            static_cast<int>(first[kHeadAxis]),
            static_cast<int>(size[kHeadAxis]),
            static_cast<int>(first[kKeyAxis]),
            static_cast<int>(size[kKeyAxis])};
  std::copy_n(first.begin(), kMaxBatchAxes, slab.first_entry.at);
  std::copy_n(size.begin(), kMaxBatchAxes, slab.batch.size);
  return slab;
}

bool starts_sum(const Slab& slab, const Operand& d_bias) {
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (d_bias.batch_stride[axis] == 0 && slab.first_entry.at[axis] > 0) return false;
  }
  return (d_bias.stride[0] != 0 || slab.first_head == 0) &&
         (d_bias.stride[2] != 0 || slab.first_key == 0);
}

bool ends_sum(const Slab& slab, const Operand& d_bias, const Problem& p) {
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    const i64 end = slab.first_entry.at[axis] + slab.batch.size[axis];
    if (d_bias.batch_stride[axis] == 0 && end < p.batch.size[axis]) return false;
  }
  return (d_bias.stride[0] != 0 || slab.first_head + slab.heads == p.heads) &&
         (d_bias.stride[2] != 0 || slab.first_key + slab.keys == p.kv_len);
}

}  // namespace trueattn::cuda
