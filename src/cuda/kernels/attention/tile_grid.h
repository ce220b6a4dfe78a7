// The tiles of a token axis, over the whole batch.
//
// The host does not know a packed call's lengths. Sequence n therefore gets the slots from
// first_token / tile + n on, which holds all of its tiles and leaves about one slot empty.
#pragma once

#include "cuda/kernels/attention/work.h"
#include "formulas/attention/sequences.h"

namespace trueattn::cuda {

TRUEATTN_INLINE int first_slot(TokenSpan tokens, i64 sequence, int tile_size) {
  return tokens.first / tile_size + static_cast<int>(sequence);
}

// Where an entry's tiles start in an array over a TileGrid.
TRUEATTN_INLINE int first_query_slot(const Entry& b, int tile_size) {
  return b.packed ? first_slot(b.queries, b.at[3], tile_size) : 0;
}
TRUEATTN_INLINE int first_key_slot(const Problem& p, const Entry& b, int tile_size) {
  return b.packed && !p.paged() ? first_slot(b.keys, b.at[3], tile_size) : 0;
}

struct TilePlace {
  BatchIndex32 b;
  int tile;  // For an empty slot, one past the entry's tokens.
};

struct TileGrid {
  BatchShape batch;  // Of the packs, if the tokens are packed.
  int tile_size;
  int slots;  // In each element of `batch`.
  Packing packing;

  TRUEATTN_INLINE i64 count() const { return batch.count() * slots; }

  // Kernels that know it when they are compiled say whether the call `may_be_packed`.
  TRUEATTN_INLINE TilePlace at(const Problem& p, u32 flat, int slot,
                               bool may_be_packed = true) const {
    TilePlace place{BatchIndex32::of(batch, flat), slot};
    if (!may_be_packed || packing == Packing::kNone) return place;
    const Sequence* const sequences = p.sequences + flat * p.batch.sequences();
    const auto tokens = [&](i64 n) {
      return packing == Packing::kQueries ? sequences[n].queries : sequences[n].keys;
    };
    const auto first = [&](i64 n) { return first_slot(tokens(n), n, tile_size); };
    const i64 n = last_that_starts_by(slot, p.batch.sequences(), first);
    const int tiles = (tokens(n).count + tile_size - 1) / tile_size;
    place.b.at[3] = static_cast<u32>(n);
    place.tile = slot < first(n) ? tiles : lesser(slot - first(n), tiles);
    return place;
  }

  // The one that comes `number`-th in row-major order.
  TRUEATTN_INLINE TilePlace at(const Problem& p, i64 number) const {
    return at(p, static_cast<u32>(number / slots), static_cast<int>(number % slots));
  }
};

}  // namespace trueattn::cuda
