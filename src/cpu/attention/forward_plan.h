// How the forward pass is cut into tasks, and its workspace.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/attention/matrix.h"
#include "cpu/attention/passes.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

int tune(const char* name, int fallback);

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
    keys = decoding ? tune("DK", 64) : p.dim + p.v_dim > 256 ? 128 : tune("FK", kMaxTileKeys);
    const i64 share = decoding ? ceil_div(p.kv_len, kMostSplits) : p.kv_len;
    split_keys = static_cast<int>(round_up(greater<i64>(share, 1), kLeastSplit));
    splits = greater(1, static_cast<int>(ceil_div(p.kv_len, split_keys)));
  }
};

// The running softmax of a row.
template <class Real>
struct RowState {
  Real highest;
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

  ForwardBuffers(Workspace& w, const Problem& p, int block_rows, int keys)
      : rows(w.take<Row>(block_rows)),
        sums(RowSums<Real>::take(w, block_rows, p.v_dim)),
        q(take_matrix<Real>(w, block_rows, p.dim)),
        staging(take_matrix<Real>(w, kMaxLanes, p.dim)),
        k(take_matrix<Real>(w, round_up(p.dim, 4), keys)),
        v(take_matrix<Real>(w, keys, p.v_dim)),
        v_across(take_matrix<Real>(w, p.q.type == DType::kBFloat16 ? keys / 2 : 0, p.v_dim)),
        scores(take_matrix<Real>(w, lesser(block_rows, kStripRows), keys)) {}
};

template <class Real>
struct ForwardPlan {
  ForwardTiles tiles;
  int threads;
  int block_rows;
  i64 blocks;  // In each unit.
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
    const i64 wanted =
        greater<i64>(1, greater(ceil_div(strips, tune("FS", kMaxStrips)), for_balance));
    block_rows = static_cast<int>(
        clamped<i64>(ceil_div(strips, wanted) * kStripRows, 1, greater<i64>(rows, 1)));
    blocks = ceil_div(rows, block_rows);
    if (tiles.splits > 1)
      partial_sums = RowSums<Real>::take(workspace, units * tiles.splits * rows, p.v_dim);
    const int keys =
        static_cast<int>(lesser<i64>(tiles.keys, round_up(p.kv_len, 2 * i64{kMaxLanes})));
    buffers = PerWorker<ForwardBuffers<Real>>(workspace, threads, p, block_rows, keys);
  }
};

}  // namespace trueattn::cpu
