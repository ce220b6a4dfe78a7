// How the backward pass is cut into tasks, and its workspace.
#pragma once

#include "cpu/attention/gradient_sums.h"
#include "cpu/attention/key_tile.h"
#include "cpu/attention/workspaces.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

// What decides the order of sums. It follows from one unit's sizes alone.
struct BackwardTiles {
  int rows, keys;  // In a tile.
  int row_tiles, key_tiles;

  explicit BackwardTiles(const Problem& p) {
    constexpr i64 kRows = 96;
    const i64 all_rows = rows_per_unit(p);
    rows = static_cast<int>(all_rows <= kRows + kRows / 2 ? greater<i64>(all_rows, 1) : kRows);
    row_tiles = static_cast<int>(ceil_div(all_rows, rows));
    // Even with no keys, a task must write d_q.
    const int all_keys = greater(p.kv_len, 1);
    keys = static_cast<int>(
        round_up(ceil_div(all_keys, ceil_div(all_keys, most_tile_keys(p))), kMaxGrain));
    key_tiles = static_cast<int>(ceil_div(all_keys, keys));
  }
};

// A weight is exp(logit - shift - log_sum), and its logit's gradient is weight * (d_weight - mean).
template <class Real>
struct RowTerms {
  Real shift, log_sum, mean;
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

template <class Real>
struct BackwardBuffers {
  Row* rows;
  Real* row_sums;
  Matrix<Real> staging, k, k_transposed, v_transposed, d_k, d_v;  // For a task.
  Matrix<Real> q, d_out, weights, d_logits, slopes;               // For a step.
  Matrix<Real> k_across, q_across, d_out_across, d_logits_along;  // For pairs of bfloat16.

  BackwardBuffers(Workspace& w, const Problem& p, const BackwardTiles& tiles)
      : rows(w.take<Row>(tiles.rows)),

        row_sums(w.take<Real>(tiles.rows)),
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
    if (score_terms(p).have_slope()) slopes = take_matrix<Real>(w, tiles.rows, tiles.keys);
    if (p.q.type != DType::kBFloat16) return;
    k_across = take_matrix<Real>(w, tiles.keys / 2, p.dim);
    q_across = take_matrix<Real>(w, ceil_div(tiles.rows, 2), p.dim);
    d_out_across = take_matrix<Real>(w, ceil_div(tiles.rows, 2), p.v_dim);
    d_logits_along = take_matrix<Real>(w, tiles.rows, tiles.keys / 2);
  }
};

// A task takes a whole unit, key tile by key tile, so that its d_q stays in one core's cache. The
// last few units are split into one task for each key tile, to even out the load. Both add in one
// order.
template <class Real>
struct BackwardPlan {
  BackwardTiles tiles;
  i64 units, rows;
  int threads;
  int bundle;  // Whole units in a task.
  i64 split_units;
  AdjacentBias bias;
  BiasSums bias_sums;
  GradientSums d_k, d_v, d_bias, d_sinks;
  RowTerms<Real>* row_terms;  // By unit and row.
  RowsSummary* summaries;     // By unit and row tile.
  Progress* progress;         // By unit and key tile.
  Matrix<Real> d_q;           // By slot and row.
  PerWorker<BackwardBuffers<Real>> buffers;

  BackwardPlan(const Problem& p, const Gradients& g, const Context& context, Workspace& workspace)
      : tiles(p),
        units(unit_count(p)),
        rows(rows_per_unit(p)),
        threads(thread_count(context, units * tiles.key_tiles, 5 * product_operations(p))),
        // A bundle of heads that share their bias sums would make the next bundle wait for all of
        // it.
        bundle(bias_sums_of(g.d_bias) == BiasSums::kByPair && g.d_bias.stride[0] == 0
                   ? 1
                   : bundle_size(p, units, threads)),
        split_units(threads == 1 ? 0 : lesser(units, round_up(threads, bundle))),
        bias(p, workspace),
        bias_sums(bias_sums_of(g.d_bias)),
        row_terms(workspace.take<RowTerms<Real>>(units * rows)),
        summaries(workspace.take<RowsSummary>(units * tiles.row_tiles)),
        progress(workspace.take<Progress>(units * tiles.key_tiles)),
        d_q(take_matrix<Real>(workspace, g.d_q.present ? d_q_slots() * rows : 0, p.dim)),
        buffers(workspace, threads, p, tiles) {
    const DType real = sum_type(p.q.type);
    const Extents each_row = {p.batch, {p.heads, p.q_len, 1}};
    d_k = GradientSums::as_needed(g.d_k, extents_of(p, "SGD"), real, workspace);
    d_v = GradientSums::as_needed(g.d_v, extents_of(p, "SGE"), real, workspace);
    d_sinks = GradientSums::summed(g.d_sinks, each_row, real, workspace);
    if (bias_sums == BiasSums::kByQuery) {
      d_bias = GradientSums::summed(g.d_bias, each_row, real, workspace);
    } else if (bias_sums == BiasSums::kByKey) {
      d_bias = GradientSums::summed(g.d_bias, {p.batch, {p.heads, 1, p.kv_len}}, real, workspace);
    } else if (g.d_bias.stride[2] == 1) {
      d_bias = GradientSums::as_needed(g.d_bias, score_extents(p), real, workspace);
    } else {
      d_bias =
          GradientSums::summed(g.d_bias, score_extents(p).stored_by(g.d_bias), real, workspace);
    }
  }

  i64 whole_units() const { return units - split_units; }
  i64 d_q_slots() const { return lesser(units, threads + split_units); }

  Matrix<Real> d_q_of(i64 unit, int worker) const {
    if (d_q_slots() == units) return d_q.from(unit * rows);
    return d_q.from((unit < whole_units() ? worker : threads + unit - whole_units()) * rows);
  }
};

}  // namespace trueattn::cpu
