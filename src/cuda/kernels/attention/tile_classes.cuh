// Whether a tile is hidden, partial or full, and the walk over those that are not hidden.
#pragma once

#include "common/visibility.h"
#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/ptx.cuh"

namespace trueattn::cuda {

// Zero if the tile is hidden. Else kVisible, and a bit for each reason why it is partial.
struct TileClass {
  static constexpr u32 kVisible = 1, kCutByRanges = 2, kCutBySegments = 4, kCutByMask = 8;
  static constexpr int kBits = 4;

  u32 bits;

  TRUEATTN_DEVICE bool hidden() const { return bits == 0; }
  TRUEATTN_DEVICE bool has(u32 bit) const { return (bits & bit) != 0; }

  TRUEATTN_DEVICE void restrict_to(TileKind kind, u32 reason) {
    if (kind == TileKind::kHidden) bits = 0;
    if (kind == TileKind::kPartial && !hidden()) bits |= reason;
  }
};

// Without q_positions both ends of a range grow with the query, so two queries stand for all from
// `first` to `last`.
TRUEATTN_DEVICE RangeSummary summarize_consecutive(const EntryRanges& ranges, int first, int last) {
  RangeSummary summary;
  const int last_real = lesser(last, ranges.q_len - 1);
  if (first > last_real) return summary;
  const KeyRange top = ranges.keys(first);
  const KeyRange bottom = ranges.keys(last_real);
  const auto edge_beyond = [&](int query) {
    return ranges.position(query) < 0 ? 0 : ranges.kv_len;
  };
  const KeyRange any{top.empty() ? edge_beyond(first) : top.begin,
                     bottom.empty() ? edge_beyond(last_real) : bottom.end};
  if (!any.empty()) summary.any = any;
  summary.all = {greater(top.begin, bottom.begin), lesser(top.end, bottom.end)};
  if (last_real < last) summary.all = {0, 0};
  return summary;
}

// Classifies the tiles of one tile of queries, for `heads` heads together. Padding and keys past
// the end make a tile partial. Queries past the end do not: kernels must give them no weight.
template <bool MayHaveSegments = true, bool MayHaveMask = true>
class QueryTileClasses {
 public:
  TRUEATTN_DEVICE QueryTileClasses(const Problem& p, const TileSummaries& summaries,
                                   const BatchIndex& b, int head, int query_tile, int heads = 1)
      : summaries_(summaries), heads_(summaries.mask_kinds.stride[0] == 0 ? 1 : heads) {
    if (summaries.ranges.present) {
      ranges_ = *element<RangeSummary>(summaries.ranges, b, query_tile);
    } else {
      const int first = query_tile * summaries.tile.queries;
      const int last = lesser(first + summaries.tile.queries, p.q_len) - 1;
      ranges_ = summarize_consecutive(EntryRanges(p, b), first, last);
    }
    if (has_segments()) {
      segments_ = *element<SegmentSummary>(summaries.q_segments, b, query_tile);
      key_segments_ = element<SegmentSummary>(summaries.kv_segments, b);
    }
    if (has_mask()) mask_kinds_ = element<TileKind>(summaries.mask_kinds, b, head, query_tile);
  }

  // The key tiles outside [first_tile, end_tile) are hidden.
  TRUEATTN_DEVICE int first_tile() const {
    return ranges_.any.empty() ? 0 : ranges_.any.begin / summaries_.tile.keys;
  }
  TRUEATTN_DEVICE int end_tile() const {
    return (ranges_.any.end + summaries_.tile.keys - 1) / summaries_.tile.keys;
  }

  TRUEATTN_DEVICE TileClass of(int key_tile) const {
    const int first_key = key_tile * summaries_.tile.keys;
    TileClass result{TileClass::kVisible};
    result.restrict_to(ranges_.kind({first_key, first_key + summaries_.tile.keys}),
                       TileClass::kCutByRanges);
    if (has_segments() && !result.hidden()) {
      const SegmentSummary keys = key_segments_[key_tile * summaries_.kv_segments.stride[0]];
      result.restrict_to(segments_.kind(keys), TileClass::kCutBySegments);
    }
    if (has_mask() && !result.hidden()) result.restrict_to(mask(key_tile), TileClass::kCutByMask);
    return result;
  }

  // The last key tile before this one that is not hidden, or -1.
  TRUEATTN_DEVICE int visible_before(int key_tile) const {
    const int first = first_tile();
    for (int tile = key_tile - 1; tile >= first; --tile) {
      if (!of(tile).hidden()) return tile;
    }
    return -1;
  }

 private:
  TRUEATTN_DEVICE bool has_segments() const {
    return MayHaveSegments && summaries_.q_segments.present;
  }
  TRUEATTN_DEVICE bool has_mask() const { return MayHaveMask && summaries_.mask_kinds.present; }

  TRUEATTN_DEVICE TileKind mask(int key_tile) const {
    const TileKind* kinds = mask_kinds_ + key_tile * summaries_.mask_kinds.stride[2];
    const TileKind first = kinds[0];
    for (int head = 1; head < heads_; ++head) {
      if (kinds[head * summaries_.mask_kinds.stride[0]] != first) return TileKind::kPartial;
    }
    return first;
  }

  const TileSummaries& summaries_;
  int heads_;
  RangeSummary ranges_;
  SegmentSummary segments_;
  const SegmentSummary* key_segments_ = nullptr;
  const TileKind* mask_kinds_ = nullptr;
};

// A tile to work on.
struct Step {
  int tile;
  u32 detail;  // The TileClass, and above it whatever the kernel adds. Zero ends a walk.

  TRUEATTN_DEVICE bool exists() const { return detail != 0; }
  TRUEATTN_DEVICE TileClass tile_class() const { return {detail % (1U << TileClass::kBits)}; }
  TRUEATTN_DEVICE u32 extra() const { return detail >> TileClass::kBits; }
};

// Goes through the candidates begin <= n < end, 32 at a time with one for each lane, and yields
// those that are not hidden. Every warp walks by itself, with all of its lanes.
class TileWalk {
 public:
  TRUEATTN_DEVICE TileWalk(int begin, int end) : unseen_(begin), end_(end) {}

  // `describe(n)` gives a candidate's Step, with no detail if it is hidden.
  template <class Describe>
  TRUEATTN_DEVICE Step next(Describe describe) {
    while (waiting_ == 0) {
      if (unseen_ >= end_) return {0, 0};
      const int candidate = unseen_ + ptx::lane_index();
      mine_ = candidate < end_ ? describe(candidate) : Step{0, 0};
      waiting_ = ptx::ballot(mine_.exists());
      unseen_ += kWarpSize;
    }
    const int lane = ptx::count_ones(~waiting_ & (waiting_ - 1));
    waiting_ &= waiting_ - 1;
    return {ptx::shuffle(mine_.tile, lane), ptx::shuffle(mine_.detail, lane)};
  }

 private:
  int unseen_, end_;
  u32 waiting_ = 0;
  Step mine_{0, 0};
};

}  // namespace trueattn::cuda
