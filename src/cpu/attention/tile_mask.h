// What a mask function hides in a tile.
#pragma once

#include "cpu/attention/key_tile.h"

namespace trueattn::cpu {

constexpr int kMostMaskedRows = kBandRows * kMostBands;

// One worker's rows, as the function has narrowed them.
struct MaskedRows {
  using Flags = std::array<u8, kMaxTileKeys + kCacheLine>;

  std::array<Row, kMostMaskedRows> rows;
  std::array<bool, kMostMaskedRows> has_holes;
  std::array<Flags, kMostMaskedRows> flags;  // By the tile's column.
};

// Replaces `rows`, and their summary, by copies whose ranges end at their first and last visible
// key of the tile. So the products and their bits do not depend on how that was found out. The
// copies start at `first_slot` of the worker's MaskedRows.
void apply_mask_function(const Unit& unit, const KeyTile& tile, std::span<const Row>& rows,
                         RowsSummary& summary, int first_slot = 0);

// For one of those copies: which columns of the tile are visible, or null if all in its range are.
inline const u8* holes_in(const Unit& unit, const Row& row) {
  const MaskedRows& masked = unit.problem.masked_rows[unit.worker];
  const auto slot = &row - masked.rows.data();
  return masked.has_holes[slot] ? masked.flags[slot].data() : nullptr;
}

}  // namespace trueattn::cpu
