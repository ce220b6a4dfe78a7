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
  const int seen_end = lesser(summary.ranges.any.end - first_, count_);
  const KeyRange seen{greater(columns.begin, summary.ranges.any.begin - first_), columns.end};
  if (seen.empty()) return {};
  // Rounding outward brings back keys that were trimmed as hidden.
  Columns rounded = covering(seen, columns);
  if (rounded.begin < columns.begin || lesser(rounded.end, seen_end) > columns.end) {
    rounded.check_segments = has_segments();
    rounded.check_mask = unit_.problem.mask.present;
  }
  return rounded;
}

Columns KeyTile::covering(KeyRange seen, Columns checks) const {
  checks.begin = seen.begin & -grain_;
  checks.end = (seen.end + grain_ - 1) & -grain_;
  checks.skipped = (seen.begin - checks.begin) & -2;
  checks.keys = seen.end - checks.begin;
  return checks;
}

Bands KeyTile::bands(const RowsSummary& summary, std::span<const Row> rows,
                     const Columns& columns) const {
  constexpr int kLeastSavedKeys = 16;
  const KeyRange whole = columns.seen_range();
  const KeyRange by_all = summary.ranges.all;
  Bands bands;
  if (whole.within({by_all.begin - first_, by_all.end - first_}).size() >
      whole.size() - kLeastSavedKeys) {
    bands.emplace_back(Band{0, rows, columns});
    return bands;
  }
  const int count = static_cast<int>(rows.size());
  int first = 0;
  RangeSummary open;  // Of the pieces from `first` on.
  const auto close = [&](int end) {
    const KeyRange seen =
        open.any.empty() ? KeyRange{whole.begin & -grain_, whole.begin & -grain_} : open.any;
    bands.emplace_back(Band{first, rows.subspan(first, end - first), covering(seen, columns)});
    first = end;
  };
  for (int done = 0; done < count; done += kBandRows) {
    RangeSummary of_rows;
    for (const Row& row : rows.subspan(done, lesser(kBandRows, count - done))) {
      of_rows.add(whole.within({row.keys.begin - first_, row.keys.end - first_}));
    }
    const KeyRange piece = of_rows.any.empty() ? KeyRange{0, 0} : of_rows.any;
    RangeSummary joined = open;
    joined.add(piece);
    if (done > 0 && joined.any.size() - joined.all.size() >= kLeastSavedKeys) {
      close(done);
      joined = {};
      joined.add(piece);
    }
    open = joined;
  }
  close(count);
  return bands;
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
