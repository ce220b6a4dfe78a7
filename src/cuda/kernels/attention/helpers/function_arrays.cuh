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

// The ranges of what a mask function reads in one tile. A whole warp finds each.
template <class Real>
struct TileRanges {
  using Range = functions::Range;

  const Problem& p;
  FunctionPoint<Real> corner;
  KeyRange queries, keys;

  TRUEATTN_DEVICE Range number(int word) const {
    return {corner.number(word), corner.number(word)};
  }

  template <class T>
  TRUEATTN_DEVICE Range read(int word, functions::Axes axes) const {
    const auto run = functions::Layout(p, axes).of(p, corner.b).of_tile(corner.head, queries, keys);
    const T* const first =
        reinterpret_cast<const T*>(p.functions.compiled.memory + corner.number(word)) + run.first;
    return among(static_cast<int>(run.count), [&](int n) { return ptx::load_constant(first + n); });
  }

  template <DType Type>
  TRUEATTN_DEVICE Range load(const Operand& tables, int word, Range rows, Range columns) const {
    constexpr i64 kMostScanned = 1024;
    const Range any = Type == DType::kBool ? Range{0, 1} : Range{};
    if (!rows.is_within({0, corner.number(word + 1) - 1}) ||
        !columns.is_within({0, corner.number(word + 2) - 1})) {
      return any;
    }
    const auto width = static_cast<int>(columns.high - columns.low + 1);
    const i64 count = (rows.high - rows.low + 1) * width;
    if (count > kMostScanned) return any;
    return among(static_cast<int>(count), [&](int n) {
      return corner.template load<i64, Type>(tables, word, static_cast<u32>(rows.low + n / width),
                                             static_cast<u32>(columns.low + n % width));
    });
  }

  template <class Read>
  TRUEATTN_DEVICE static Range among(int count, Read read) {
    Range range{functions::kMostInteger, functions::kLeastInteger};
    for (int n = ptx::lane_index(); n < count; n += kWarpSize) {
      const i64 x = read(n);
      range = range.with({x, x});
    }
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      range = range.with(
          {ptx::shuffle_xor(range.low, distance), ptx::shuffle_xor(range.high, distance)});
    }
    return range;
  }
};

// A warp takes a tile. Unless the mask's range settles it, it looks at the pairs until it has seen
// both a visible and a hidden one.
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
  using Real = RealOf<Settings::kType>;
  const functions::Range bound = Settings::mask_range(TileRanges<Real>{
      p, {p, b, head, first_query, tile.begin, 0}, {first_query, end_query}, tile});
  bool any = !bound.holds(0);
  bool all = any || !bound.is_point();
  const bool is_settled = any || !all;
  for (int query = first_query; !is_settled && query < end_query && (all || !any); ++query) {
    const KeyRange keys = in.uses_ranges ? tile.within(ranges.keys(query)) : tile;
    bool any_here = false;
    bool all_here = true;
    for (int key = keys.begin + ptx::lane_index(); key < keys.end; key += kWarpSize) {
      const bool is_visible = Settings::mask(FunctionPoint<Real>{p, b, head, query, key, 0}) != 0;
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
