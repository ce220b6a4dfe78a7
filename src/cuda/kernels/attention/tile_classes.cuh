// Whether a tile is hidden, partial or full, and the walk over those that are not hidden.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/ptx.cuh"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {

// Without q_positions both ends of a range grow with the query, so two queries stand for all from
// `first` to `last`.
TRUEATTN_DEVICE RangeSummary summarize_consecutive(EntryRanges ranges, int first, int last) {
  // `positions` is already null; saying so lets the compiler drop that branch.
  ranges.positions = nullptr;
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

// The tiles of queries outside this range see none of a tile's keys. It spares a look at every tile
// of a long sequence; bounds so large that the sums might overflow count as none.
template <bool HasSegments>
TRUEATTN_DEVICE KeyRange query_tiles_near(const Problem& p, const TileSummaries& summaries,
                                          const Entry& b, TileShape tile, int key_tile) {
  constexpr i64 kHuge = i64{1} << 60;
  const EntryRanges ranges(p, b);
  const KeyRange keys{key_tile * tile.keys, (key_tile + 1) * tile.keys};
  if (keys.begin >= ranges.kv_len) return {0, 0};
  if constexpr (HasSegments) {
    const int slot = first_key_slot(p, b, tile.keys) + key_tile;
    return element<GrowingRange>(summaries.query_tiles, b, slot)->range();
  }
  KeyRange queries{0, ranges.q_len};
  if (ranges.positions == nullptr && ranges.offset >= -kHuge && ranges.offset <= kHuge) {
    const auto query_at = [&](i64 position) {
      return static_cast<int>(clamped<i64>(position - ranges.offset, 0, queries.end));
    };
    if (ranges.left != kUnbounded && ranges.left < kHuge)
      queries.end = query_at(keys.end + ranges.left);
    if (ranges.right != kUnbounded && ranges.right < kHuge)
      queries.begin = query_at(keys.begin - ranges.right);
  }
  return {queries.begin / tile.queries, (queries.end + tile.queries - 1) / tile.queries};
}

// Classifies the tiles of one tile of queries, for `heads` heads together. Padding and keys past
// the end make a tile partial. Queries past the end do not: kernels must give them no weight.
//
// Backward passes always have summaries of the ranges, and save code by saying so.
template <bool MayHaveSegments = true, bool MayHaveMask = true, bool HasRanges = false>
class QueryTileClasses {
 public:
  // What it has looked up, for a kernel to put aside.
  struct Memory {
    RangeSummary ranges;
    SegmentSummary segments;
    const SegmentSummary* key_segments = nullptr;
    const TileKind* mask_kinds = nullptr;
  };

  TRUEATTN_DEVICE QueryTileClasses(const TileSummaries& summaries, const Memory& memory, int heads)
      : summaries_(summaries),
        heads_(summaries.mask_kinds.stride[0] == 0 ? 1 : heads),
        m_(memory) {}

  TRUEATTN_DEVICE QueryTileClasses(const Problem& p, const TileSummaries& summaries, const Entry& b,
                                   int head, int query_tile, int heads = 1)
      : QueryTileClasses(summaries, {}, heads) {
    if (b.packed && query_tile * summaries.tile.queries >= b.queries.count) return;
    const int slot = first_query_slot(b, summaries.tile.queries) + query_tile;
    if (HasRanges || summaries.ranges.present) {
      m_.ranges =
          ptx::load_read_only<RangeSummary>(element<RangeSummary>(summaries.ranges, b, slot));
    } else {
      const int first = query_tile * summaries.tile.queries;
      const int last = lesser(first + summaries.tile.queries, p.q_len) - 1;
      m_.ranges = summarize_consecutive(EntryRanges(p, b), first, last);
    }
    if (has_segments()) {
      m_.segments = *element<SegmentSummary>(summaries.q_segments, b, slot);
      m_.key_segments = element<SegmentSummary>(summaries.kv_segments, b,
                                                first_key_slot(p, b, summaries.tile.keys));
    }
    if (has_mask()) {
      const bool by_slot = summaries.mask_kinds.packing != Packing::kNone;
      m_.mask_kinds = element<TileKind>(summaries.mask_kinds, b, head, by_slot ? slot : query_tile);
    }
  }

  TRUEATTN_DEVICE const Memory& memory() const { return m_; }

  // The key tiles outside [first_tile, end_tile) are hidden.
  TRUEATTN_DEVICE int first_tile() const {
    return m_.ranges.any.empty() ? 0 : m_.ranges.any.begin / summaries_.tile.keys;
  }
  TRUEATTN_DEVICE int end_tile() const {
    return (m_.ranges.any.end + summaries_.tile.keys - 1) / summaries_.tile.keys;
  }

  TRUEATTN_DEVICE TileClass of(int key_tile) const {
    const int first_key = key_tile * summaries_.tile.keys;
    TileClass result{TileClass::kVisible};
    result.restrict_to(m_.ranges.kind({first_key, first_key + summaries_.tile.keys}),
                       TileClass::kCutByRanges);
    if (has_segments() && !result.hidden()) {
      const SegmentSummary keys = m_.key_segments[key_tile * summaries_.kv_segments.stride[0]];
      result.restrict_to(m_.segments.kind(keys), TileClass::kCutBySegments);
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
    const TileKind* kinds = m_.mask_kinds + key_tile * summaries_.mask_kinds.stride[2];
    const TileKind first = kinds[0];
    for (int head = 1; head < heads_; ++head) {
      if (kinds[head * summaries_.mask_kinds.stride[0]] != first) return TileKind::kPartial;
    }
    return first;
  }

  const TileSummaries& summaries_;
  int heads_;
  Memory m_;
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

  // `describe(n)` gives a candidate's detail, which is zero if it is hidden. A Step's tile is its
  // n.
  template <class Describe>
  TRUEATTN_DEVICE Step next(Describe describe) {
    seek(describe);
    return pop();
  }

  // The parts of `next`. After `seek`, looking at the front again spares holding it in registers.
  template <class Describe>
  TRUEATTN_DEVICE void seek(Describe describe) {
    while (unseen_ < end_ && ptx::ballot(mine_ != 0) == 0) {
      const int candidate = unseen_ + ptx::lane_index();
      mine_ = candidate < end_ ? describe(candidate) : 0;
      unseen_ += kWarpSize;
    }
  }

  TRUEATTN_DEVICE Step front() const {
    const u32 waiting = ptx::ballot(mine_ != 0);
    const int lane = ptx::count_ones(~waiting & (waiting - 1)) % kWarpSize;
    return {unseen_ - kWarpSize + lane, ptx::shuffle(mine_, lane)};
  }

  TRUEATTN_DEVICE Step pop() {
    const Step step = front();
    if (step.tile == unseen_ - kWarpSize + ptx::lane_index()) mine_ = 0;
    return step;
  }

 private:
  // A main loop has few registers to spare, so this is all that is kept.
  int unseen_, end_;
  u32 mine_ = 0;  // The detail of this lane's candidate, until it has been yielded.
};

}  // namespace trueattn::cuda
