// Before the main kernels: the functions' numbers, their hoisted arrays, and the tiles' classes.
#pragma once

#include "cuda/kernels/attention/functions.cuh"
#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// Numbers travel as a kernel's arguments, since a copy from the host could not be captured.
template <class Settings>
TRUEATTN_DEVICE void write_words(const WordsParameters& parameters) {
  const int n = ptx::thread_index();
  if (n < parameters.count) ptx::store_global(parameters.to + n, parameters.words[n]);
}

// Calls visit(point) for this thread's elements of a stage.
template <class Real, class Visit>
TRUEATTN_DEVICE void for_stage_elements(const StageParameters& stage, Visit visit) {
  const Problem& p = stage.problem;
  const int part = ptx::block_index() % stage.parts;
  const int head = ptx::block_index() / stage.parts % stage.heads;
  const Entry b =
      p.entry(BatchIndex32::of(p.batch, ptx::block_index() / stage.parts / stage.heads), p.packed);
  const functions::Axes tokens = stage.axes & functions::kTokens;
  const i64 queries = b.queries.count;
  const i64 keys = b.keys.count;
  const i64 count = tokens == 0                      ? 1
                    : queries == 0 || keys == 0      ? 0
                    : tokens == functions::kPair     ? queries * keys
                    : tokens == functions::kDiagonal ? queries + keys - 1
                    : tokens == functions::kQuery    ? queries
                                                     : keys;
  for (i64 n = i64{part} * kHelperThreads + ptx::thread_index(); n < count;
       n += i64{stage.parts} * kHelperThreads) {
    const i64 query = tokens == functions::kPair       ? n / keys
                      : tokens == functions::kQuery    ? n
                      : tokens == functions::kDiagonal ? queries - 1
                                                       : 0;
    const i64 key = tokens == functions::kPair ? n % keys : tokens == functions::kQuery ? 0 : n;
    visit(FunctionPoint<Real>{p, b, head, static_cast<int>(query), static_cast<int>(key), 0});
  }
}

template <class Settings>
TRUEATTN_DEVICE void run_stage(const StageParameters& stage) {
  for_stage_elements<RealOf<Settings::kType>>(
      stage, [&](const auto& at) { Settings::stage(stage.number, at); });
}

// A warp looks at the pairs of one tile until it has seen both a visible and a hidden one.
template <class Settings>
TRUEATTN_DEVICE void classify_tiles(const ClassifyParameters& in) {
  const Problem& p = in.problem;
  const i64 number = i64{ptx::block_index()} * kHelperWarps + ptx::warp_index();
  if (number >= in.query_tiles.count() * in.heads * in.key_tiles) return;
  const auto key_tile = static_cast<int>(number % in.key_tiles);
  const auto head = static_cast<int>(number / in.key_tiles % in.heads);
  const TilePlace at = in.query_tiles.at(p, number / in.key_tiles / in.heads);
  const Entry b = p.entry(at.b, p.packed);
  const int first_query = at.tile * in.tile.queries;
  const int end_query = lesser(first_query + in.tile.queries, b.queries.count);
  const KeyRange tile{key_tile * in.tile.keys, lesser((key_tile + 1) * in.tile.keys, b.keys.count)};
  if (first_query >= end_query || tile.empty()) return;
  const EntryRanges ranges(p, b);
  bool any = false;
  bool all = true;
  for (int query = first_query; query < end_query && (all || !any); ++query) {
    const KeyRange keys = in.uses_ranges ? tile.within(ranges.keys(query)) : tile;
    bool any_here = false;
    bool all_here = true;
    for (int key = keys.begin + ptx::lane_index(); key < keys.end; key += kWarpSize) {
      const bool is_visible =
          Settings::mask(FunctionPoint<RealOf<Settings::kType>>{p, b, head, query, key, 0}) != 0;
      any_here |= is_visible;
      all_here &= is_visible;
    }
    if (keys.empty()) continue;
    any |= ptx::warp_any(any_here);
    all &= ptx::warp_all(all_here);
  }
  if (ptx::lane_index() != 0) return;
  TileKind kind = mask_kind(any, all);
  if (in.dense_kinds.present)
    kind = lesser(kind, *element<TileKind>(in.dense_kinds, b, head, at.tile, key_tile));
  const int slot = first_query_slot(b, in.tile.queries) + at.tile;
  ptx::store_global(element<TileKind>(in.kinds, b, head, slot, key_tile), kind);
}

}  // namespace trueattn::cuda
