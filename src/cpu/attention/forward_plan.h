// How the forward pass is cut into tasks, and its workspace.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/attention/passes.h"
#include "cpu/attention/workspaces.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

// Rows go through the products in strips; a task is a block of strips that share packed keys.
constexpr int kStripRows = 48;
constexpr int kMaxStrips = 16;

// What decides the order of sums. It follows from one unit's sizes alone, so that results depend
// neither on the batch nor on the threads.
struct ForwardTiles {
  int keys;        // In a tile.
  int split_keys;  // Decoding has too few rows to share out, so tasks split the keys.
  int splits;

  explicit ForwardTiles(const Problem& p) {
    constexpr int kLeastSplit = 1024;
    constexpr int kMostSplits = 64;

    const bool decoding = rows_per_unit(p) <= kStripRows;
    keys = most_tile_keys(p) / (decoding ? 2 : 1);
    const i64 share = decoding ? ceil_div(p.kv_len, kMostSplits) : p.kv_len;
    split_keys = static_cast<int>(round_up(greater<i64>(share, 1), kLeastSplit));
    splits = greater(1, static_cast<int>(ceil_div(p.kv_len, split_keys)));
  }
};

// The running softmax of a row.
template <class Real>
struct RowState {
  Real row_max;
  Real sum;
  Real weight;  // The sum again, of the weights as the product with the values took them.
};

template <class Real>
struct RowSums {
  RowState<Real>* states = nullptr;
  Matrix<Real> values;

  RowSums from(i64 row) const { return {states + row, values.from(row)}; }

  static RowSums take(Workspace& workspace, i64 rows, int v_dim) {
    return {workspace.take<RowState<Real>>(rows), take_matrix<Real>(workspace, rows, v_dim)};
  }
};

template <class Real>
struct ForwardBuffers {
  Row* rows;
  RowSums<Real> sums;
  Matrix<Real> q, staging, k, v, v_across, scores;

  ForwardBuffers(Workspace& w, const Problem& p, int bundle, int block_rows, int keys)
      : rows(w.take<Row>(block_rows)),
        sums(RowSums<Real>::take(w, i64{bundle} * block_rows, p.v_dim)),
        q(take_matrix<Real>(w, i64{bundle} * block_rows, p.dim)),
        staging(take_matrix<Real>(w, kMaxLanes, p.dim)),
        k(take_matrix<Real>(w, round_up(p.dim, 4), keys)),
        v(take_matrix<Real>(w, keys, p.v_dim)),
        v_across(take_matrix<Real>(w, p.q.type == DType::kBFloat16 ? keys / 2 : 0, p.v_dim)),
        scores(take_matrix<Real>(w, lesser(block_rows, kStripRows), keys)) {}
};

struct ForwardTask {
  i64 unit;  // The first of its bundle.
  i64 first_row;
  int split;
};

template <class Real>
struct ForwardPlan {
  ForwardTiles tiles;
  int threads;
  int block_rows;
  i64 blocks;  // In each unit.
  int bundle;  // Units that go through each key tile together.
  i64 tasks;
  AdjacentBias bias;
  RowSums<Real> partial_sums;  // By unit, split and row, if there are several splits.
  PerWorker<ForwardBuffers<Real>> buffers;

  ForwardPlan(const Problem& p, const Context& context, Workspace& workspace)
      : tiles(p), bias(p, workspace) {
    const i64 units = unit_count(p);
    const i64 rows = rows_per_unit(p);
    const i64 strips = ceil_div(rows, kStripRows);
    threads = thread_count(context, units * strips * tiles.splits, 2 * product_operations(p));
    // Large blocks pack the keys less often; small ones even out the threads' loads.
    constexpr i64 kTasksPerThread = 4;
    const i64 for_balance = threads == 1 ? 1 : ceil_div(kTasksPerThread * threads, units);
    const i64 wanted = greater<i64>(1, greater(ceil_div(strips, kMaxStrips), for_balance));
    block_rows = static_cast<int>(
        clamped<i64>(ceil_div(strips, wanted) * kStripRows, 1, greater<i64>(rows, 1)));
    blocks = ceil_div(rows, block_rows);
    bundle = bundle_size(p, units * blocks * tiles.splits, threads);
    tasks = units / bundle * blocks * tiles.splits;
    if (tiles.splits > 1)
      partial_sums = RowSums<Real>::take(workspace, units * tiles.splits * rows, p.v_dim);
    const int keys = static_cast<int>(lesser<i64>(tiles.keys, round_up(p.kv_len, kMaxGrain)));
    buffers = PerWorker<ForwardBuffers<Real>>(workspace, threads, p, bundle, block_rows, keys);
  }

  ForwardTask task(i64 index) const {
    // Last rows first: under a causal mask they take longest.
    const i64 block = blocks - 1 - index / tiles.splits % blocks;
    return {index / tiles.splits / blocks * bundle, block * block_rows,
            static_cast<int>(index % tiles.splits)};
  }

  RowSums<Real> partial_sums_of(i64 unit, int split) const {
    return partial_sums.from((unit * tiles.splits + split) * block_rows);
  }
};

}  // namespace trueattn::cpu
