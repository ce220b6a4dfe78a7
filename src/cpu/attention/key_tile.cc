#include "cpu/attention/key_tile.h"

#include <algorithm>

namespace trueattn::cpu {

RowsSummary summarize(const Unit& unit, std::span<const Row> rows) {
  const Operand& ids = unit.problem.q_segment_ids;
  RowsSummary summary;
  for (const Row& row : unit.without_padding(rows)) {
    summary.ranges.add(row.keys);
    if (ids.present) summary.segments.add(ids.integer(unit.batch, row.query));
  }
  return summary;
}

KeyTile::KeyTile(const Unit& unit, int first, int size, int grain)
    : unit_(unit),
      first_(first),
      count_(clamped(unit.ranges.kv_len - first, 0, size)),
      grain_(grain) {
  if (!has_segments()) return;
  low_ids_ = high_ids_ = {};
  for (int j = 0; j < count_; ++j) {
    const i64 id = unit.problem.kv_segment_ids.integer(unit.batch, first + j);
    low_ids_[j] = static_cast<u32>(id);
    high_ids_[j] = static_cast<u32>(id >> 32);
    segments_[j / kRun].add(id);
    all_segments_.add(id);
  }
}

Columns KeyTile::visible_columns(const RowsSummary& summary, std::span<const Row> rows) const {
  if (!may_be_seen(summary)) return {};
  Columns columns{greater(summary.ranges.any.begin - first_, 0) / grain_ * grain_,
                  lesser(summary.ranges.any.end - first_, count_)};
  if (has_segments()) narrow_by_segments(summary.segments, columns);
  if (unit_.problem.mask.present && !columns.empty()) narrow_by_mask(rows, columns);
  if (columns.empty()) return {};
  // Rounding outward brings back keys that were trimmed as hidden.
  const Columns exact = columns;
  columns.begin = columns.begin / grain_ * grain_;
  columns.end = static_cast<int>(round_up(columns.end, grain_));
  columns.keys = lesser(columns.end, count_) - columns.begin;
  const int seen_end = lesser(columns.begin + columns.keys, summary.ranges.any.end - first_);
  if (columns.begin < exact.begin || seen_end > exact.end) {
    columns.check_segments = has_segments();
    columns.check_mask = unit_.problem.mask.present;
  }
  return columns;
}

void KeyTile::narrow_by_segments(const SegmentSummary& rows, Columns& columns) const {
  const auto kind = [&](int column) { return rows.kind(segments_[column / kRun]); };
  while (!columns.empty() && kind(columns.begin) == TileKind::kHidden) columns.begin += kRun;
  while (!columns.empty() && kind(columns.end - 1) == TileKind::kHidden) {
    columns.end = (columns.end - 1) / kRun * kRun;
  }
  for (int column = columns.begin; column < columns.end; column += kRun) {
    columns.check_segments |= kind(column) != TileKind::kFull;
  }
}

void KeyTile::narrow_by_mask(std::span<const Row> rows, Columns& columns) const {
  const Lines mask = unit_.by_head(unit_.problem.mask);
  if (mask.token_bytes == 0) rows = rows.first(lesser<size_t>(rows.size(), unit_.group));
  std::array<u8, kMaxTileKeys> any_visible{};
  u8 all_visible = 1;
  const int begin = columns.begin;
  const int end = columns.end;
  for (const Row& row : rows) {
    const auto* flags = reinterpret_cast<const u8*>(mask[row].at(first_));
    const auto scan = [&](auto stride) {
      for (int j = begin; j < end; ++j) {
        any_visible[j] |= flags[j * stride];
        all_visible = lesser(all_visible, flags[j * stride]);
      }
    };
    mask.first.stride == 1 ? scan(std::integral_constant<int, 1>()) : scan(mask.first.stride);
  }
  while (!columns.empty() && any_visible[columns.begin] == 0) ++columns.begin;
  while (!columns.empty() && any_visible[columns.end - 1] == 0) --columns.end;
  columns.check_mask = mask_kind(!columns.empty(), all_visible != 0) == TileKind::kPartial;
}

}  // namespace trueattn::cpu
