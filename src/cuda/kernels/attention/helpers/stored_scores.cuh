// The kernels that follow a main backward kernel which stored dS. A block has a tile of queries.
#pragma once

#include "cuda/kernels/attention/d_q_accumulator.cuh"
#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/attention/tile_classes.cuh"
#include "cuda/kernels/tiles/mma.cuh"

namespace trueattn::cuda {

template <class Settings>
struct StoredScoresJob {
  using Stored = StoredOf<Settings::kType>;

  Entry b;
  int head, query_tile, first_query;
  int first_tile, end_tile;  // Of the slab's keys.
  Stored* d_scores;          // At the tile's first query and the slab's first key.

  TRUEATTN_DEVICE StoredScoresJob(const StoredScoresParameters& parameters, int number) {
    const BackwardArguments& a = parameters.arguments;
    const TileShape tile = a.summaries.tile;
    const WorkItem item = parameters.order.at(number);
    const BatchIndex32 in_slab = BatchIndex32::of(a.slab.batch, item.entry);
    b = a.problem.entry(a.slab.in_problem(in_slab), Settings::kPacked);
    head = a.slab.first_head + item.unit;
    query_tile = parameters.order.tiles - 1 - item.tile;
    first_query = query_tile * tile.queries;
    first_tile = a.slab.first_key / tile.keys;
    end_tile = first_tile + (a.slab.keys + tile.keys - 1) / tile.keys;
    d_scores = element<Stored>(a.d_scores, in_slab, item.unit, first_query);
  }
};

// Zeroes the tiles that the main kernel skipped, so that the bias's gradient needs no classes.
template <class Settings>
TRUEATTN_DEVICE void zero_hidden_scores(const StoredScoresParameters& parameters) {
  constexpr int kPiece = kPieceElements<Settings::kType>;
  const BackwardArguments& a = parameters.arguments;
  const TileShape tile = a.summaries.tile;
  const StoredScoresJob<Settings> job(parameters, ptx::block_index());
  const QueryTileClasses<true, true, true> classes(a.problem, a.summaries, job.b, job.head,
                                                   job.query_tile);
  const int rows = lesser(tile.queries, a.problem.q_len - job.first_query);
  const int across = tile.keys / kPiece;
  const int thread = ptx::thread_index();
  const auto if_hidden = [&](int n) { return classes.of(n).hidden() ? 1U : 0U; };
  TileWalk walk(job.first_tile, job.end_tile);
  for (Step step = walk.next(if_hidden); step.exists(); step = walk.next(if_hidden)) {
    const int key = (step.tile - job.first_tile) * tile.keys + thread % across * kPiece;
    if (key >= a.slab.keys) continue;
    for (int row = thread / across; row < rows; row += kHelperThreads / across) {
      ptx::store_global(job.d_scores + row * a.d_scores.stride[1] + key, Packed<u32, 4>{});
    }
  }
}

// dQ = dS K. The sum goes on from one slab of keys to the next, so slabs do not change its bits.
template <class Settings>
TRUEATTN_DEVICE void d_q_from_scores(const StoredScoresParameters& parameters) {
  constexpr DType kType = Settings::kType;
  constexpr int kThreads = Settings::kThreads, kKeys = Settings::kKeys, kDim = Settings::kDim;
  using Stored = StoredOf<kType>;
  using Real = RealOf<kType>;
  using Grid = WarpGrid<Real, Settings::kQueries, kDim, kThreads / kWarpSize>;
  using ScoreTile = SharedTile<kType, Settings::kQueries, kKeys>;
  using KeyTile = SharedTile<kType, kKeys, kDim>;
  constexpr int kScoreBytes = Settings::kQueries * kKeys * size_of(kType);
  constexpr int kStageBytes = kScoreBytes + kKeys * kDim * size_of(kType);
  const BackwardArguments& a = parameters.arguments;
  const Problem& p = a.problem;
  const int slice = ptx::block_index() % parameters.slices;
  const StoredScoresJob<Settings> job(parameters, ptx::block_index() / parameters.slices);
  const int real_keys = EntryRanges(p, job.b).kv_len;
  const GlobalMatrix<kType> scores{job.d_scores, a.d_scores.stride[1], 1, p.q_len - job.first_query,
                                   a.slab.keys};
  const GlobalMatrix<kType> keys{KeySource(p, job.b, job.head).row<Stored>(p.k), p.k.stride[0],
                                 p.k.stride[2], real_keys, p.dim};
  const QueryTileClasses<true, true, true> classes(p, a.summaries, job.b, job.head, job.query_tile);
  TileWalk walk(greater(job.first_tile, classes.first_tile()),
                lesser(job.end_tile, classes.end_tile()));
  const auto copy_next = [&](int stage) {
    const Step step = walk.next([&](int n) { return classes.of(n).bits; });
    if (!step.exists()) return false;
    const u32 to = ptx::shared_base() + stage * kStageBytes;
    ScoreTile{to}.template copy<kThreads, true>(
        scores.from(0, (step.tile - job.first_tile) * kKeys));
    KeyTile{to + kScoreBytes}.template copy<kThreads, Settings::kVectors>(
        keys.from(step.tile * kKeys, slice * kDim));
    return true;
  };

  bool more = copy_next(0);
  const int first_query = job.first_query + Grid::first_row();
  const DqAccumulatorPart<typename Grid::Part> sums(
      parameters.sums.strip<Real>(flat_head_of(p, job.b, job.head), job.b, first_query, slice),
      kDim, Grid::first_column(), job.b.queries.count - first_query);
  auto d_q = sums.load_if(a.slab.first_key > 0);
  for (int stage = 0; more; stage = 1 - stage) {
    finish_copies();
    more = copy_next(1 - stage);
    const u32 from = ptx::shared_base() + stage * kStageBytes;
    add_mma(d_q, rows_of(ScoreTile{from}, Grid::first_row()),
            columns_of(KeyTile{from + kScoreBytes}, Grid::first_column()));
  }
  if (a.slab.first_key + a.slab.keys < p.kv_len) {
    sums.store(d_q);
  } else {
    store_query_gradient<kType, Settings::kVectors>(
        d_q, p, a.gradients.d_q, job.b, job.head, first_query, slice * kDim + Grid::first_column());
  }
}

}  // namespace trueattn::cuda
