#include "cpu/attention/tile_mask.h"

#include <algorithm>
#include <cstring>

#include "cpu/attention/prefetch.h"
#include "cpu/functions/functions.h"

namespace trueattn::cpu {
namespace {

// Narrows a row's keys by their flags, which start at the tile's first key. Returns whether some
// between the new ends are hidden.
bool trim(KeyRange& keys, const u8* flags, int first_key) {
  const u8* const begin = flags + (keys.begin - first_key);
  const auto* const first = static_cast<const u8*>(std::memchr(begin, 1, keys.size()));
  if (first == nullptr) {
    keys = {0, 0};
    return false;
  }
  const auto* const last = static_cast<const u8*>(memrchr(begin, 1, keys.size()));
  keys = {first_key + static_cast<int>(first - flags),
          first_key + static_cast<int>(last - flags) + 1};
  return std::memchr(first, 0, last - first) != nullptr;
}

// The function is bounded in cells of this size, which lie within the tiles of a block mask.
constexpr int kCellQueries = 64, kCellKeys = 128;

// Some rows whose queries lie in one cell, with their slots.
class Cells {
 public:
  Cells(const Unit& unit, const KeyTile& tile, Machine& machine, std::span<Row> rows, int slot)
      : unit_(unit),
        tile_(tile),
        machine_(machine),
        mask_(unit.problem.compiled->plan().mask),
        masked_(unit.problem.masked_rows[unit.worker]),
        rows_(rows),
        slot_(slot),
        by_head_((mask_.program[mask_.result].axes & functions::kHead) != 0) {}

  void narrow(KeyRange keys) {
    const TokenSpan span = queries_of(unit_.without_padding(rows_));
    if (span.count == 0) return;
    // The keys of the cells that are not hidden. While those are full, no flags are needed.
    KeyRange seen{0, 0};
    bool has_flags = false;
    for (KeyRange cell{0, keys.begin}; cell.end < keys.end;) {
      cell = {cell.end, cell.end + lesser(kCellKeys - cell.end % kCellKeys, keys.end - cell.end)};
      const auto [range, node] = machine_.focus(mask_.result, {unit_.first_head(), unit_.group},
                                                {span.first, span.first + span.count}, cell);
      if (range.high == 0) continue;
      if (seen.empty()) seen = {cell.begin, cell.begin};
      if (!has_flags && (range.low == 0 || seen.end < cell.begin)) {
        has_flags = true;
        fill(seen, 1);
      }
      if (has_flags) {
        fill({seen.end, cell.begin}, 0);
        range.low == 0 ? evaluate(node, cell) : fill(cell, 1);
      }
      seen.end = cell.end;
    }
    for (int i = 0; i < std::ssize(rows_); ++i) {
      KeyRange& own = rows_[i].keys = rows_[i].keys.within(seen);
      if (!has_flags || own.empty()) continue;
      if (is_like_previous(i)) masked_.flags[slot_ + i] = masked_.flags[slot_ + i - 1];
      masked_.has_holes[slot_ + i] = trim(own, flags_of(i, tile_.first()), tile_.first());
    }
  }

 private:
  bool is_like_previous(int i) const { return !by_head_ && i > 0 && rows_[i].head > 0; }
  u8* flags_of(int i, int key) const { return &masked_.flags[slot_ + i][key - tile_.first()]; }

  void fill(KeyRange keys, u8 flag) const {
    for (int i = 0; i < std::ssize(rows_) && !keys.empty(); ++i)
      std::memset(flags_of(i, keys.begin), flag, keys.size());
  }

  void evaluate(int node, KeyRange cell) const {
    for (int i = 0; i < std::ssize(rows_); ++i) {
      const Row& row = rows_[i];
      const KeyRange keys = row.keys.within(cell);
      if (keys.empty() || is_like_previous(i)) continue;
      machine_.run(unit_.first_head() + row.head, row.query, keys.begin, keys.size());
      narrow_to_bytes(machine_[node], keys.size(), flags_of(i, keys.begin));
    }
  }

  const Unit& unit_;
  const KeyTile& tile_;
  Machine& machine_;
  const functions::Mask& mask_;
  MaskedRows& masked_;
  std::span<Row> rows_;
  int slot_;
  bool by_head_;
};

}  // namespace

void apply_mask_function(const Unit& unit, const KeyTile& tile, std::span<const Row>& rows,
                         RowsSummary& summary, int first_slot) {
  if (!tile.may_be_seen(summary)) return;
  Machine machine = unit.problem.compiled->mask_machine(unit.problem, unit.batch, unit.worker);
  const KeyRange keys = summary.ranges.any.within({tile.first(), tile.first() + tile.count()});
  const TokenSpan queries = queries_of(unit.without_padding(rows));
  const functions::Range whole =
      machine.bound(unit.problem.compiled->plan().mask.result, {unit.first_head(), unit.group},
                    {queries.first, queries.first + queries.count}, keys);
  if (whole.high == 0) {
    summary = {};
    return;
  }
  MaskedRows& masked = unit.problem.masked_rows[unit.worker];
  const std::span<Row> copies(masked.rows.data() + first_slot, rows.size());
  std::ranges::transform(rows, copies.begin(), [&](const Row& row) {
    return Row{row.head, row.query, row.keys.within(keys)};
  });
  std::fill_n(masked.has_holes.begin() + first_slot, rows.size(), false);
  for (size_t begin = 0, end = 0; whole.low == 0 && begin < rows.size(); begin = end) {
    const int cell = rows[begin].query / kCellQueries;
    while (end < rows.size() && rows[end].query / kCellQueries == cell) ++end;
    Cells(unit, tile, machine, copies.subspan(begin, end - begin),
          first_slot + static_cast<int>(begin))
        .narrow(keys);
  }
  rows = copies;
  summary = summarize(unit, rows);
}

}  // namespace trueattn::cpu
