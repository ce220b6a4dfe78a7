// The forward pass's workspace.
#pragma once

#include "cpu/attention/few_rows.h"
#include "cpu/attention/forward_schedule.h"
#include "cpu/attention/key_tile.h"
#include "cpu/attention/preparation.h"
#include "cpu/attention/workspaces.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

static_assert(kStripRows <= kBandRows * kMostBands && kMaxBundle * kFewRows <= kMostMaskedRows);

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
  RowSums<Real> sums;      // Of one chunk.
  RowSums<double> totals;  // Of the chunks so far, if there are several.
  Matrix<Real> q, staging, k, v, v_across, scores;
  Matrix<Real> tile_values;  // For few rows.

  ForwardBuffers(Workspace& w, const Problem& p, int task_rows, int keys)
      : rows(w.take<Row>(task_rows)),
        sums(RowSums<Real>::take(w, task_rows, p.v_dim)),
        totals(RowSums<double>::take(w, p.kv_len > kChunkKeys ? task_rows : 0, p.v_dim)),
        q(take_matrix<Real>(w, task_rows, p.dim)),
        staging(take_matrix<Real>(w, kMaxGrain, greater(p.dim, p.v_dim))),
        k(take_matrix<Real>(w, round_up(p.dim, 4), keys)),
        v(take_matrix<Real>(w, keys, p.v_dim)),
        v_across(take_matrix<Real>(w, p.q.type == DType::kBFloat16 ? keys / 2 : 0, p.v_dim)),
        scores(take_matrix<Real>(w, lesser(task_rows, greater(kStripRows, kMaxBundle * kFewRows)),
                                 keys)),
        tile_values(take_matrix<Real>(w, lesser(task_rows, kMaxBundle * kFewRows), p.v_dim)) {}
};

template <class Real>
struct ForwardPlan {
  ForwardSchedule schedule;
  Preparation preparation;
  RowSums<Real> parts;  // Of the tasks that take one chunk.
  PerWorker<ForwardBuffers<Real>> buffers;

  ForwardPlan(const Problem& p, const Context& context, Workspace& workspace)
      : schedule(p, context, workspace),
        preparation(p, {}, schedule.most_threads(), workspace),
        parts(RowSums<Real>::take(workspace, schedule.most_part_rows(), p.v_dim)),
        buffers(workspace, schedule.most_threads(), p, schedule.most_task_rows(),
                forward_tile_keys(p)) {}
};

}  // namespace trueattn::cpu
