// A tile of keys: its masking data, and the part of it that some rows can see.
#pragma once

#include <array>
#include <span>

#include "cpu/attention/unit.h"

namespace trueattn::cpu {

constexpr int kMaxTileKeys = 256;

// Wide heads take fewer, so that a tile's packed operands stay in the second-level cache.
inline int most_tile_keys(const Problem& p) {
  return p.dim + p.v_dim > 256 ? kMaxTileKeys / 2 : kMaxTileKeys;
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
  int keys = 0;            // How many of them are keys.
  bool check_segments = false, check_mask = false;

  int width() const { return end - begin; }
  bool empty() const { return begin >= end; }
};

class KeyTile {
 public:
  using Words = std::array<u32, kMaxTileKeys>;

  // Up to `size` keys from `first` on, without padding. Columns come in multiples of `grain`.
  KeyTile(const Unit& unit, int first, int size, int grain);

  int first() const { return first_; }
  int count() const { return count_; }

  // A cheap test that needs no rows: if it fails, no column is visible.
  bool may_be_seen(const RowsSummary& summary) const {
    return count_ > 0 && summary.ranges.kind({first_, first_ + count_}) != TileKind::kHidden &&
           (!has_segments() || summary.segments.kind(all_segments_) != TileKind::kHidden);
  }

  Columns visible_columns(const RowsSummary& summary, std::span<const Row> rows) const;

  // Segment ids, in halves that fit a float's lane.
  const Words& low_ids() const { return low_ids_; }
  const Words& high_ids() const { return high_ids_; }

 private:
  static constexpr int kRun = 16;  // The keys in each segment summary.

  bool has_segments() const { return unit_.problem.kv_segment_ids.present; }
  void narrow_by_segments(const SegmentSummary& rows, Columns& columns) const;
  void narrow_by_mask(std::span<const Row> rows, Columns& columns) const;

  const Unit& unit_;
  int first_, count_, grain_;
  SegmentSummary all_segments_;
  std::array<SegmentSummary, kMaxTileKeys / kRun> segments_;
  Words low_ids_, high_ids_;
};

}  // namespace trueattn::cpu
