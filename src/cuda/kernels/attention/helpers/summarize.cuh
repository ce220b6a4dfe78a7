// Makes the TileSummaries, a warp for each.
#pragma once

#include "cuda/kernels/attention/helpers/segment_table.cuh"
#include "cuda/kernels/attention/mask_bits.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"

namespace trueattn::cuda {

struct MaskPlace {
  BatchIndex b;
  int head, query_tile, key_tile;

  TRUEATTN_DEVICE MaskPlace(const MaskTiles& tiles, i64 number) {
    key_tile = static_cast<int>(number % tiles.key_tiles);
    number /= tiles.key_tiles;
    query_tile = static_cast<int>(number % tiles.query_tiles);
    number /= tiles.query_tiles;
    head = static_cast<int>(number % tiles.heads);
    b = tiles.batch.index(number / tiles.heads);
  }
};

// Segments narrow only the keys that any query sees: their own summaries say whether they cut a
// tile.
TRUEATTN_DEVICE RangeSummary summarize_ranges(const SummarizeParameters& parameters, const Entry& b,
                                              int first, int end) {
  const Problem& p = parameters.problem;
  const EntryRanges ranges(p, b);
  RangeSummary plain, narrowed;
  for (int query = first + ptx::lane_index(); query < end; query += kWarpSize) {
    KeyRange keys = ranges.keys(query);
    plain.add(keys);
    if (p.q_segment_ids.present && !keys.empty())
      keys = keys.within(SegmentTable(parameters, b).keys(p.q_segment_ids.integer(b, query)));
    narrowed.add(keys);
  }
  return {{ptx::warp_min(narrowed.any.begin), ptx::warp_max(narrowed.any.end)},
          {ptx::warp_max(plain.all.begin), ptx::warp_min(plain.all.end)}};
}

TRUEATTN_DEVICE void summarize_segments(const Operand& ids, const Entry& b, int first, int end,
                                        SegmentSummary* to) {
  SegmentSummary summary;
  for (int n = first + ptx::lane_index(); n < end; n += kWarpSize) summary.add(ids.integer(b, n));
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    summary = {lesser(summary.low, ptx::shuffle_xor(summary.low, distance)),
               greater(summary.high, ptx::shuffle_xor(summary.high, distance))};
  }
  if (ptx::lane_index() == 0) ptx::store_global(to, summary);
}

TRUEATTN_DEVICE void summarize_queries(const SummarizeParameters& parameters, TilePlace at) {
  const Problem& p = parameters.problem;
  const TileSummaries& to = parameters.summaries;
  const Entry b = p.entry(at.b, p.packed);
  const int first = at.tile * to.tile.queries;
  if (first >= b.queries.count) return;
  const int end = lesser(first + to.tile.queries, p.q_len);
  const int slot = first_query_slot(b, to.tile.queries) + at.tile;
  const RangeSummary ranges = summarize_ranges(parameters, b, first, end);
  if (ptx::lane_index() == 0) ptx::store_global(element<RangeSummary>(to.ranges, b, slot), ranges);
  if (!p.q_segment_ids.present) return;
  summarize_segments(p.q_segment_ids, b, first, lesser(end, b.queries.count),
                     element<SegmentSummary>(to.q_segments, b, slot));
  if (ranges.any.empty()) return;
  for (int tile = ranges.any.begin / to.tile.keys + ptx::lane_index();
       tile <= (ranges.any.end - 1) / to.tile.keys; tile += kWarpSize) {
    widen_to(element<GrowingRange>(to.query_tiles, b, first_key_slot(p, b, to.tile.keys) + tile),
             at.tile);
  }
}

TRUEATTN_DEVICE void summarize_keys(const Problem& p, const TileSummaries& to, TilePlace at) {
  const Entry b = p.entry(at.b, p.packed);
  const int first = at.tile * to.tile.keys;
  if (first >= b.keys.count) return;
  summarize_segments(
      p.kv_segment_ids, b, first, lesser(first + to.tile.keys, b.keys.count),
      element<SegmentSummary>(to.kv_segments, b, first_key_slot(p, b, to.tile.keys) + at.tile));
}

TRUEATTN_DEVICE void summarize_mask(const Problem& p, const TileSummaries& to, MaskPlace at) {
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
  const auto is_among = [&](i64 count) {
    if (number < count) return true;
    number -= count;
    return false;
  };
  if (is_among(parameters.query_tiles.count())) {
    summarize_queries(parameters, parameters.query_tiles.at(p, number));
  } else if (is_among(parameters.key_tiles.count())) {
    summarize_keys(p, to, parameters.key_tiles.at(p, number));
  } else if (is_among(parameters.mask.count())) {
    summarize_mask(p, to, {parameters.mask, number});
  }
}

}  // namespace trueattn::cuda
