// A hash table from each segment id of an entry to the range that holds its keys. With it a tile of
// queries knows where to look, however the ids are numbered.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/ptx.cuh"

namespace trueattn::cuda {

TRUEATTN_DEVICE void widen_to(GrowingRange* range, int index) {
  ptx::raise_to(&range->most_less_begin, GrowingRange::kMost - index);
  ptx::raise_to(&range->end, index + 1);
}

// Which slot an id gets depends on timing, but what it holds in the end does not.
class SegmentTable {
 public:
  TRUEATTN_DEVICE SegmentTable(const SummarizeParameters& parameters, const Entry& b)
      : ids_(parameters.problem.kv_segment_ids),
        b_(b),
        slots_(static_cast<SegmentSlot*>(parameters.segment_table.data) +
               2 * parameters.segment_table.offset(b)),
        size_(2U * b.keys.count) {}

  TRUEATTN_DEVICE void add(int key) const {
    const auto claim = [&](SegmentSlot* slot) {
      return ptx::compare_and_swap(&slot->owner, 0, key + 1);
    };
    widen_to(&probe(ids_.integer(b_, key), claim)->keys, key);
  }

  // In a later launch. The entry must have keys.
  TRUEATTN_DEVICE KeyRange keys(i64 id) const {
    return probe(id, [](SegmentSlot* slot) { return slot->owner; })->keys.range();
  }

 private:
  // The id's slot, or the first free one. At least half of them are free.
  template <class Owner>
  TRUEATTN_DEVICE SegmentSlot* probe(i64 id, Owner owner_of) const {
    const u64 hash = static_cast<u64>(id) * 0x9E3779B97F4A7C15ULL >> 32;
    for (auto at = static_cast<u32>(hash * size_ >> 32);; at = at + 1 == size_ ? 0 : at + 1) {
      const int owner = owner_of(slots_ + at);
      if (owner == 0 || ids_.integer(b_, owner - 1) == id) return slots_ + at;
    }
  }

  const Operand& ids_;
  Entry b_;
  SegmentSlot* slots_;
  u32 size_;
};

// A warp for each tile of keys. Only the two ends of a run of equal ids are added.
template <class Settings>
TRUEATTN_DEVICE void index_segments(const SummarizeParameters& parameters) {
  const Problem& p = parameters.problem;
  const i64 number = i64{ptx::block_index()} * kHelperWarps + ptx::warp_index();
  if (number >= parameters.key_tiles.count()) return;
  const TilePlace at = parameters.key_tiles.at(p, number);
  const Entry b = p.entry(at.b, p.packed);
  const int keys = EntryRanges(p, b).kv_len;
  const int size = parameters.key_tiles.tile_size;
  const auto id = [&](int key) { return p.kv_segment_ids.integer(b, key); };
  for (int key = at.tile * size + ptx::lane_index(); key < lesser((at.tile + 1) * size, keys);
       key += kWarpSize) {
    if (key == 0 || key == keys - 1 || id(key - 1) != id(key) || id(key + 1) != id(key))
      SegmentTable(parameters, b).add(key);
  }
}

}  // namespace trueattn::cuda
