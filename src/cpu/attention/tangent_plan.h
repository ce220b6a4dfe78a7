// The forward tangent's workspace. Its tasks are those of the forward pass.
#pragma once

#include "cpu/attention/forward_schedule.h"
#include "cpu/attention/key_tile.h"
#include "cpu/attention/preparation.h"
#include "cpu/attention/row_statistics.h"
#include "cpu/attention/workspaces.h"

namespace trueattn::cpu {

template <class Real>
struct TangentRow {
  RowStatistics<Real> statistics;
  std::array<Real, kMaxDirections> t_lse;  // Given, in a second derivative.
  double sum;                              // Of TangentWeights::of_value.
  // The same as the product took them, so that their rounding cancels where one key dominates.
  double rounded_sum;
};

// Of the inputs, or of their tangents along a direction. What does not move is null.
template <class Real>
struct TangentOperands {
  Matrix<Real> q, k, v, v_across, scores;

  TangentOperands() = default;
  TangentOperands(Workspace& w, const Problem& p, const std::array<const Operand*, 3>& qkv,
                  int rows, int keys)
      : scores(take_matrix<Real>(w, kStripRows, keys)) {
    if (qkv[0]->present) q = take_matrix<Real>(w, rows, p.dim);
    if (qkv[1]->present) k = take_matrix<Real>(w, round_up(p.dim, 4), keys);
    if (!qkv[2]->present) return;
    v = take_matrix<Real>(w, keys, p.v_dim);
    if (p.q.type == DType::kBFloat16) v_across = take_matrix<Real>(w, keys / 2, p.v_dim);
  }
};

template <class Real>
struct TangentBuffers {
  Row* rows;
  TangentRow<Real>* terms;
  Matrix<Real> values, staging, second_dots;
  TangentOperands<Real> primal;
  std::array<TangentOperands<Real>, kMaxDirections> moved;

  TangentBuffers(Workspace& w, const Problem& p, std::span<const Tangents> directions,
                 int task_rows, int keys)
      : rows(w.take<Row>(task_rows)),
        terms(w.take<TangentRow<Real>>(task_rows)),
        values(take_matrix<Real>(w, task_rows, p.v_dim)),
        staging(take_matrix<Real>(w, kMaxLanes, greater(p.dim, p.v_dim))),
        second_dots(take_matrix<Real>(w, directions.size() > 1 ? kStripRows : 0, keys)),
        primal(w, p, {&p.q, &p.k, &p.v}, task_rows, keys) {
    for (size_t n = 0; n < directions.size(); ++n) {
      const Tangents& t = directions[n];
      moved[n] = {w, p, {&t.t_q, &t.t_k, &t.t_v}, task_rows, keys};
    }
  }
};

template <class Real>
struct TangentPlan {
  ForwardSchedule schedule;
  Preparation preparation;
  PerWorker<TangentBuffers<Real>> buffers;

  TangentPlan(const Problem& p, const Derivatives& derivatives, const Context& context,
              Workspace& workspace)
      : schedule(p, context, workspace, ForwardSchedule::Rows::kWhole),
        preparation(p, derivatives, schedule.most_threads(), workspace),
        buffers(workspace, schedule.most_threads(), p, derivatives.directions,
                schedule.most_task_rows(), forward_tile_keys(p)) {}
};

}  // namespace trueattn::cpu
