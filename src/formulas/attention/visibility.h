// Which keys a query sees, and what that means for a tile. Every back end decides it here.
#pragma once

#include "formulas/attention/problem.h"

namespace trueattn {

// Keys begin <= j < end. An empty range is {0, 0}.
struct KeyRange {
  int begin, end;

  TRUEATTN_INLINE bool empty() const { return begin >= end; }
  TRUEATTN_INLINE int size() const { return empty() ? 0 : end - begin; }
  TRUEATTN_INLINE bool contains(int key) const { return begin <= key && key < end; }

  TRUEATTN_INLINE KeyRange within(KeyRange other) const {
    const KeyRange both{greater(begin, other.begin), lesser(end, other.end)};
    return both.empty() ? KeyRange{0, 0} : both;
  }
};

// Causality, window, positions and lengths of one batch entry, as a range of keys for each query.
struct EntryRanges {
  int q_len, kv_len;  // Without padding.
  i64 offset, left, right;
  const void* positions;  // Null if query i stands at offset + i.
  i64 position_stride;
  DType position_type;

  TRUEATTN_INLINE EntryRanges(const Problem& p, const Entry& b)
      : q_len(length(p.q_lengths, b, b.queries.count)),
        kv_len(length(p.kv_lengths, b, b.keys.count)),
        offset(b.packed && p.aligns_ends
                   ? kv_len - q_len
                   : lesser(p.q_offsets.present ? p.q_offsets.integer(b) : p.q_offset, kMaxOffset)),
        left(p.window_left),
        right(p.window_right),
        positions(p.q_positions.present ? p.q_positions.address(b) : nullptr),
        position_stride(p.q_positions.stride[0]),
        position_type(p.q_positions.type) {}

  // Reads nothing for padding, whose position is arbitrary.
  TRUEATTN_INLINE i64 position(int query) const {
    if (positions == nullptr) return offset + query;
    return query < q_len ? load_integer(positions, position_type, query * position_stride) : 0;
  }

  // Empty for padding and past the end. The comparisons are arranged so that nothing overflows.
  TRUEATTN_INLINE KeyRange keys(int query) const {
    if (query >= q_len) return {0, 0};
    const i64 p = position(query);
    const i64 begin = left == kUnbounded || p <= left ? 0 : p - left;
    const i64 end = right == kUnbounded || p >= kv_len - right ? kv_len : p + right + 1;
    if (begin >= end) return {0, 0};
    return {static_cast<int>(begin), static_cast<int>(end)};
  }

  TRUEATTN_INLINE static int length(const Operand& lengths, const BatchIndex& b, int axis) {
    return lengths.present ? static_cast<int>(clamped<i64>(lengths.integer(b), 0, axis)) : axis;
  }

 private:
  static constexpr i64 kMaxOffset = 0x7fffffff00000000LL;
};

// A query's position in two parts. Its distance to a key is Real(near - key) + Real(far): that
// rounds alike in both passes, wherever their tiles begin, even when Real cannot hold it exactly.
struct SplitPosition {
  int near;
  i64 far;

  TRUEATTN_INLINE explicit SplitPosition(i64 position)
      : near(static_cast<int>(clamped<i64>(position, 0, kMaxLength))), far(position - near) {}
};

// Ordered so that several conditions on one tile combine by `lesser`.
enum class TileKind : u8 { kHidden, kPartial, kFull };

// Zero if the tile is hidden. Else kVisible, and a bit for each reason why it is partial.
struct TileClass {
  static constexpr u32 kVisible = 1, kCutByRanges = 2, kCutBySegments = 4, kCutByMask = 8;
  static constexpr int kBits = 4;

  u32 bits;

  TRUEATTN_INLINE bool hidden() const { return bits == 0; }
  TRUEATTN_INLINE bool has(u32 bit) const { return (bits & bit) != 0; }

  TRUEATTN_INLINE void restrict_to(TileKind kind, u32 reason) {
    if (kind == TileKind::kHidden) bits = 0;
    if (kind == TileKind::kPartial && !hidden()) bits |= reason;
  }
};

// The key ranges of a tile's queries, summed up.
struct RangeSummary {
  KeyRange any{0x7fffffff, 0};  // Holds every key that some query sees.
  KeyRange all{0, 0x7fffffff};  // The keys that every query sees.

  TRUEATTN_INLINE void add(KeyRange row) {
    if (!row.empty()) any = {lesser(any.begin, row.begin), greater(any.end, row.end)};
    all = {greater(all.begin, row.begin), lesser(all.end, row.end)};
  }

  TRUEATTN_INLINE TileKind kind(KeyRange tile) const {
    if (tile.end <= any.begin || any.end <= tile.begin) return TileKind::kHidden;
    return all.begin <= tile.begin && tile.end <= all.end ? TileKind::kFull : TileKind::kPartial;
  }
};

// The segment ids of a tile's queries or keys, summed up.
struct SegmentSummary {
  i64 low = 0x7fffffffffffffffLL, high = -0x7fffffffffffffffLL - 1;

  TRUEATTN_INLINE void add(i64 id) {
    low = lesser(low, id);
    high = greater(high, id);
  }

  TRUEATTN_INLINE TileKind kind(const SegmentSummary& other) const {
    if (high < other.low || other.high < low) return TileKind::kHidden;
    return low == high && other.low == other.high ? TileKind::kFull : TileKind::kPartial;
  }
};

TRUEATTN_INLINE TileKind mask_kind(bool any_visible, bool all_visible) {
  if (!any_visible) return TileKind::kHidden;
  return all_visible ? TileKind::kFull : TileKind::kPartial;
}

}  // namespace trueattn
