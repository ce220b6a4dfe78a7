// The backward pass's workspace.
#pragma once

#include "cpu/attention/backward_schedule.h"
#include "cpu/attention/gradient_sums.h"
#include "cpu/attention/key_tile.h"
#include "cpu/attention/prefetch.h"
#include "cpu/attention/preparation.h"
#include "cpu/attention/workspaces.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

// A weight is exp(logit - shift - log_sum), and its logit's gradient is weight * (d_weight - mean).
template <class Real>
struct RowTerms {
  Real shift, log_sum, mean;
};

template <class Real>
struct RowTangents {
  Real lse, mean;
};

// The token axes that the bias gradient keeps decide how the logits' gradients reach it.
enum class BiasSums {
  kNone,
  kByPair,   // Stored, or added in turn by the units that share it.
  kByKey,    // Each head has a row of sums, in which each task owns its keys.
  kByQuery,  // Each row has one sum, added to in turn with d_q.
};

inline BiasSums bias_sums_of(const Operand& d_bias) {
  if (!d_bias.present || d_bias.empty) return BiasSums::kNone;
  if (d_bias.stride[2] == 0) return BiasSums::kByQuery;
  return d_bias.stride[1] == 0 ? BiasSums::kByKey : BiasSums::kByPair;
}

// The tangent pass has a second set, whose inputs are the tangents. Each set's weights and d_logits
// are what multiplies its inputs: tangents in the first set, and the plain ones in the second.
template <class Real>
struct BackwardBuffers {
  Row* rows;
  Real *row_sums, *distance_sums;                                 // For d_bias and d_alibi_slopes.
  Matrix<Real> staging, k, k_transposed, v_transposed, d_k, d_v;  // For a task.
  Matrix<Real> q, d_out, weights, d_logits, slopes;               // For a step.
  Matrix<Real> k_across, q_across, d_out_across, d_logits_along;  // For pairs of bfloat16.

  BackwardBuffers(Workspace& w, const Problem& p, const BackwardTiles& tiles, bool has_slopes)
      : rows(w.take<Row>(tiles.rows)),
        row_sums(w.take<Real>(tiles.rows)),
        distance_sums(w.take<Real>(tiles.rows)),
        staging(take_matrix<Real>(w, kMaxLanes, greater(p.dim, p.v_dim))),
        k(take_matrix<Real>(w, tiles.keys, p.dim)),
        k_transposed(take_matrix<Real>(w, round_up(p.dim, 4), tiles.keys)),
        v_transposed(take_matrix<Real>(w, round_up(p.v_dim, 4), tiles.keys)),
        d_k(take_matrix<Real>(w, tiles.keys, p.dim)),
        d_v(take_matrix<Real>(w, tiles.keys, p.v_dim)),
        q(take_matrix<Real>(w, tiles.rows, p.dim)),
        d_out(take_matrix<Real>(w, tiles.rows, p.v_dim)),
        weights(take_matrix<Real>(w, tiles.rows, tiles.keys)),
        d_logits(take_matrix<Real>(w, tiles.rows, tiles.keys)) {
    if (has_slopes) slopes = take_matrix<Real>(w, tiles.rows, tiles.keys);
    if (p.q.type != DType::kBFloat16) return;
    k_across = take_matrix<Real>(w, tiles.keys / 2, p.dim);
    q_across = take_matrix<Real>(w, ceil_div(tiles.rows, 2), p.dim);
    d_out_across = take_matrix<Real>(w, ceil_div(tiles.rows, 2), p.v_dim);
    d_logits_along = take_matrix<Real>(w, tiles.rows, tiles.keys / 2);
  }
};

// Tiles first <= n < end.
struct TileRange {
  int first, end;

  bool contains(int tile) const { return first <= tile && tile < end; }
};

// The key tiles that add to a row tile's d_q in turn. The first sets it and the last stores it,
// so there is one even if the rows see nothing.
inline TileRange key_tiles_of(const RowsSummary& rows, const BackwardTiles& tiles) {
  const KeyRange keys = rows.ranges.any;
  if (keys.empty()) return {0, 1};
  return {keys.begin / tiles.keys, (keys.end - 1) / tiles.keys + 1};
}

template <class Real>
struct BackwardPlan {
  const Tangents* direction;  // Null unless this is the tangent pass.
  BiasSums bias_sums;
  bool fetches;
  BackwardSchedule schedule;
  Preparation preparation;
  GradientSums d_k, d_v, d_bias, d_sinks, d_slopes;
  RowTerms<Real>* row_terms;        // By row.
  RowTangents<Real>* row_tangents;  // By row, in the tangent pass.
  RowsSummary* summaries;           // By row tile.
  Progress* progress;               // By key tile.
  TileRange* row_tiles;             // By key tile: holds those whose `key_tiles_of` holds it.
  Matrix<Real> own_d_q, shared_d_q;
  PerWorker<BackwardBuffers<Real>> buffers, tangent_buffers;
  // What the functions' gradients by pair are summed over, in turn: among kEntry and kHead.
  InlineVector<functions::Axes, 3> shared_pairs;

  BackwardPlan(const Problem& p, const Derivatives& derivatives, const Context& context,
               Workspace& workspace)
      : direction(derivatives.order() > 0 ? derivatives.directions.data() : nullptr),
        bias_sums(bias_sums_of(derivatives.gradients->d_bias)),
        fetches(is_large(p)),
        schedule(p, context, workspace),
        preparation(p, derivatives, schedule.most_threads(), workspace),
        row_terms(workspace.take<RowTerms<Real>>(total_rows(p))),
        row_tangents(workspace.take<RowTangents<Real>>(derivatives.order() * total_rows(p))),
        summaries(workspace.take<RowsSummary>(schedule.most_row_tiles())),
        progress(workspace.take<Progress>(schedule.most_key_tiles())),
        row_tiles(workspace.take<TileRange>(schedule.most_key_tiles())),
        buffers(workspace, schedule.most_threads(), p, BackwardTiles::largest(p),
                direction != nullptr || score_terms(p).have_slope()),
        tangent_buffers(workspace, derivatives.order() * schedule.most_threads(), p,
                        BackwardTiles::largest(p), false) {
    const Gradients& g = *derivatives.gradients;
    if (g.d_q.present) {
      own_d_q =
          take_matrix<Real>(workspace, schedule.most_threads() * schedule.own_d_q_rows(), p.dim);
      shared_d_q = take_matrix<Real>(workspace, schedule.shared_d_q_rows(), p.dim);
    }
    const DType real = sum_type(p.q.type);
    d_k = GradientSums::as_needed(g.d_k, extents_of(p, "SGD"), real, workspace);
    d_v = GradientSums::as_needed(g.d_v, extents_of(p, "SGE"), real, workspace);
    d_sinks = GradientSums::of_rows(g.d_sinks, p, workspace);
    d_slopes = GradientSums::of_rows(g.d_alibi_slopes, p, workspace);
    if (bias_sums == BiasSums::kByQuery) {
      d_bias = GradientSums::of_rows(g.d_bias, p, workspace);
    } else if (bias_sums == BiasSums::kByKey) {
      d_bias = GradientSums::summed(g.d_bias, {p.batch, {p.heads, 1, p.kv_len}}, real, workspace);
    } else if (g.d_bias.stride[2] == 1 && !p.packed) {  // A sequence reaches only a corner of it.
      d_bias = GradientSums::as_needed(g.d_bias, score_extents(p), real, workspace);
    } else {
      d_bias =
          GradientSums::summed(g.d_bias, score_extents(p).stored_by(g.d_bias), real, workspace);
    }
  }

  PreparedProblem prepare(const Problem& given, const Gradients& g, const Context& context) {
    const PreparedProblem p = preparation.run(given, context);
    if (p.has_score_function) find_shared_pairs(p.compiled->plan());
    // A bundle of units that share their sums would make the next bundle wait for all of it.
    const bool heads_share_bias = bias_sums == BiasSums::kByPair && g.d_bias.stride[0] == 0;
    schedule.make(p, context, !heads_share_bias && shared_pairs.size() == 0);
    return p;
  }

  void find_shared_pairs(const functions::Plan& plan) {
    for (const functions::Array& array : plan.arrays) {
      const functions::Axes shared = ~array.axes & (functions::kEntry | functions::kHead);
      if (array.has_gradient && functions::is_by_pair(array.axes) && shared != 0 &&
          std::ranges::find(shared_pairs, shared) == shared_pairs.end()) {
        shared_pairs.emplace_back(shared);
      }
    }
  }

  Matrix<Real> d_q_of(const BackwardUnit& unit, int worker) const {
    return unit.first_d_q_row < 0 ? own_d_q.from(worker * schedule.own_d_q_rows())
                                  : shared_d_q.from(unit.first_d_q_row);
  }
};

}  // namespace trueattn::cpu
