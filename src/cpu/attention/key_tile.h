// A tile of keys: its masking data, and the part of it that some rows can see.
#pragma once

#include <array>
#include <span>

#include "cpu/attention/unit.h"
#include "cpu/inline_vector.h"
#include "cpu/matmul/matrix.h"

namespace trueattn::cpu {

constexpr int kMaxTileKeys = 256;

// Wide heads take fewer, so that a tile's packed operands stay in the second-level cache.
inline int most_tile_keys(const Problem& p) {
  return p.dim + p.v_dim > 256 ? kMaxTileKeys / 2 : kMaxTileKeys;
}

// What a buffer for a tile needs when the tiles start at multiples of that.
inline int forward_tile_keys(const Problem& p) {
  return static_cast<int>(lesser<i64>(most_tile_keys(p), round_up(p.kv_len, kMaxGrain)));
}

struct RowsSummary {
  RangeSummary ranges;
  SegmentSummary segments;
};

// Padding is left out.
RowsSummary summarize(const Unit& unit, std::span<const Row> rows);

// The columns of a tile that are worth computing, and the checks that they still need.
struct Columns {
  int begin = 0, end = 0;  // Multiples of the grain, so `end` may pass the last key.
  // Counted from `begin`, only columns skipped <= j < keys may be seen. `skipped` is even.
  int skipped = 0, keys = 0;
  bool check_segments = false, check_mask = false;

  int width() const { return end - begin; }
  KeyRange seen_range() const { return {begin + skipped, begin + keys}; }  // Within the tile.
  bool empty() const { return begin >= end; }
};

// Neighbouring rows that see nearly the same columns. Cutting a tile into bands spares the products
// most of what the edge of a causal mask or of a window hides.
struct Band {
  int first;  // Among the rows that were cut.
  std::span<const Row> rows;
  Columns columns;

  int count() const { return static_cast<int>(rows.size()); }
};

constexpr int kBandRows = 24, kMostBands = 6;
static_assert(kBandRows % 2 == 0, "a pair of bfloat16 rows must not lie in two bands");
using Bands = InlineVector<Band, kMostBands>;

class KeyTile {
 public:
  using Words = std::array<u32, kMaxTileKeys>;

  // Up to `size` keys from `first` on, without padding. Columns come in multiples of `grain`, a
  // power of 2.
  KeyTile(const Unit& unit, int first, int size, int grain);

  int first() const { return first_; }
  int count() const { return count_; }

  // A cheap test that needs no rows: if it fails, no column is visible.
  bool may_be_seen(const RowsSummary& summary) const {
    return count_ > 0 && summary.ranges.kind({first_, first_ + count_}) != TileKind::kHidden &&
           (!has_segments() || summary.segments.kind(all_segments_) != TileKind::kHidden);
  }

  Columns visible_columns(const RowsSummary& summary, std::span<const Row> rows) const;

  // For up to kBandRows * kMostBands rows and their visible columns. A band's columns may be empty.
  Bands bands(const RowsSummary& summary, std::span<const Row> rows, const Columns& columns) const;

  // Segment ids, in halves that fit a float's lane.
  const Words& low_ids() const { return low_ids_; }
  const Words& high_ids() const { return high_ids_; }

 private:
  static constexpr int kRun = 16;  // The keys in each segment summary.

  bool has_segments() const { return unit_.problem.kv_segment_ids.present; }
  Columns covering(KeyRange seen, Columns checks) const;
  void narrow_by_segments(const SegmentSummary& rows, Columns& columns) const;
  void narrow_by_mask(std::span<const Row> rows, Columns& columns) const;

  const Unit& unit_;
  int first_, count_, grain_;
  SegmentSummary all_segments_;
  std::array<SegmentSummary, kMaxTileKeys / kRun> segments_;
  Words low_ids_, high_ids_;
};

}  // namespace trueattn::cpu
