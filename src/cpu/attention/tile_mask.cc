#include "cpu/attention/tile_mask.h"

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

}  // namespace

void apply_mask_function(const Unit& unit, const KeyTile& tile, std::span<const Row>& rows,
                         RowsSummary& summary, int first_slot) {
  if (!tile.may_be_seen(summary)) return;
  const Functions& functions = *unit.problem.compiled;
  const functions::Mask& mask = functions.plan().mask;
  const Machine machine = functions.mask_machine(unit.problem, unit.batch, unit.worker);
  const KeyRange keys = summary.ranges.any.within({tile.first(), tile.first() + tile.count()});
  const functions::Range bound =
      machine.bound(mask.result, {unit.first_head(), unit.group},
                    queries_of(unit.without_padding(rows)), {keys.begin, keys.size()});
  if (bound.high == 0) {
    summary = {};
    return;
  }
  MaskedRows& masked = unit.problem.masked_rows[unit.worker];
  const bool by_head = (mask.program[mask.result].axes & functions::kHead) != 0;
  for (int i = 0; i < std::ssize(rows); ++i) {
    const int slot = first_slot + i;
    Row& row = masked.rows[slot] = {rows[i].head, rows[i].query, rows[i].keys.within(keys)};
    bool& has_holes = masked.has_holes[slot] = false;
    if (bound.low != 0 || row.keys.empty()) continue;
    if (!by_head && i > 0 && row.head > 0) {
      row.keys = masked.rows[slot - 1].keys;
      has_holes = masked.has_holes[slot - 1];
      if (has_holes) masked.flags[slot] = masked.flags[slot - 1];
      continue;
    }
    u8* const flags = masked.flags[slot].data();
    machine.run(unit.first_head() + row.head, row.query, row.keys.begin, row.keys.size());
    narrow_to_bytes(machine[mask.result], row.keys.size(), flags + (row.keys.begin - tile.first()));
    has_holes = trim(row.keys, flags, tile.first());
  }
  rows = {masked.rows.data() + first_slot, rows.size()};
  summary = summarize(unit, rows);
}

}  // namespace trueattn::cpu
