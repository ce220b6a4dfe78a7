// Makes the TileSummaries, a warp for each.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/attention/mask_bits.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"

namespace trueattn::cuda {

struct SummaryPlace {
  BatchIndex b;
  int head, query_tile, key_tile;

  TRUEATTN_DEVICE SummaryPlace(const SummaryExtents& extents, i64 number) {
    key_tile = static_cast<int>(number % extents.key_tiles);
    number /= extents.key_tiles;
    query_tile = static_cast<int>(number % extents.query_tiles);
    number /= extents.query_tiles;
    head = static_cast<int>(number % extents.heads);
    b = extents.batch.index(number / extents.heads);
  }
};

TRUEATTN_DEVICE void summarize_ranges(const Problem& p, const TileSummaries& to, SummaryPlace at) {
  const int first = at.query_tile * to.tile.queries;
  const RangeSummary summary =
      summarize_each(EntryRanges(p, at.b), first, lesser(first + to.tile.queries, p.q_len));
  if (ptx::lane_index() != 0) return;
  ptx::store_global(element<RangeSummary>(to.ranges, at.b, at.query_tile), summary);
}

TRUEATTN_DEVICE void summarize_segments(const Operand& ids, int length, const Operand& to,
                                        const BatchIndex& b, int tile, int tile_size) {
  const int end = lesser((tile + 1) * tile_size, length);
  SegmentSummary summary;
  for (int n = tile * tile_size + ptx::lane_index(); n < end; n += kWarpSize) {
    summary.add(ids.integer(b, n));
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    summary = {lesser(summary.low, ptx::shuffle_xor(summary.low, distance)),
               greater(summary.high, ptx::shuffle_xor(summary.high, distance))};
  }
  if (ptx::lane_index() == 0) ptx::store_global(element<SegmentSummary>(to, b, tile), summary);
}

TRUEATTN_DEVICE void summarize_mask(const Problem& p, const TileSummaries& to, SummaryPlace at) {
  const Operand& mask = p.mask;
  const int first_row = at.query_tile * to.tile.queries;
  const int rows = mask.stride[1] == 0 ? 1 : lesser(to.tile.queries, p.q_len - first_row);
  // One word stands for all keys of a mask that is the same for them.
  const int words = mask.stride[2] == 0 ? 1 : to.tile.keys / 32;
  const int keys = mask.stride[2] == 0 ? 32 : p.kv_len;
  bool any = false;
  bool all = true;
  for (int n = ptx::lane_index(); n < rows * words; n += kWarpSize) {
    const int row = first_row + n / words;
    const int word = at.key_tile * words + n % words;
    const int count = clamped(keys - word * 32, 0, 32);
    const u32 bits =
        pack_mask(element<u8>(mask, at.b, at.head, row, word * 32), mask.stride[2], count);
    any = any || bits != 0;
    all = all && ptx::count_ones(bits) == count;
    if (to.mask_bits.present)
      ptx::store_global(element<u32>(to.mask_bits, at.b, at.head, row, word), bits);
  }
  const bool any_visible = ptx::warp_any(any);
  const bool all_visible = ptx::warp_all(all);
  if (ptx::lane_index() != 0) return;
  ptx::store_global(element<TileKind>(to.mask_kinds, at.b, at.head, at.query_tile, at.key_tile),
                    mask_kind(any_visible, all_visible));
}

template <class Settings>
TRUEATTN_DEVICE void summarize_tiles(const SummarizeParameters& parameters) {
  const Problem& p = parameters.problem;
  const TileSummaries& to = parameters.summaries;
  i64 number = i64{ptx::block_index()} * kHelperWarps + ptx::warp_index();
  const auto is_among = [&](const SummaryExtents& extents) {
    if (number < extents.count) return true;
    number -= extents.count;
    return false;
  };
  if (is_among(parameters.ranges)) {
    summarize_ranges(p, to, {parameters.ranges, number});
  } else if (is_among(parameters.q_segments)) {
    const SummaryPlace at(parameters.q_segments, number);
    summarize_segments(p.q_segment_ids, p.q_len, to.q_segments, at.b, at.query_tile,
                       to.tile.queries);
  } else if (is_among(parameters.kv_segments)) {
    const SummaryPlace at(parameters.kv_segments, number);
    summarize_segments(p.kv_segment_ids, p.kv_len, to.kv_segments, at.b, at.key_tile, to.tile.keys);
  } else if (is_among(parameters.mask)) {
    summarize_mask(p, to, {parameters.mask, number});
  }
}

}  // namespace trueattn::cuda
