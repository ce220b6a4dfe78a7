// The forward pass's tangent, of first or second order. A task walks the key tiles for a block of
// rows. Their statistics are known, so there is no running softmax.
#include "cpu/attention/attention.h"
#include "cpu/attention/prefetch.h"
#include "cpu/attention/tangent_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/tangent.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/dropout-inl.h"
#include "cpu/attention/logit_tangents-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

template <class Format>
class TangentBlock {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using M = Matrix<Real>;
  using Math = VectorMath<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  TangentBlock(const Unit& unit, const Outputs& saved, std::span<const Tangents> directions,
               const TangentBuffers<Real>& buffers, std::span<const Row> rows)
      : p_(unit.problem),
        unit_(unit),
        saved_(saved),
        directions_(directions),
        buffers_(buffers),
        all_rows_(rows),
        rows_(unit.without_padding(rows)) {}

  void run(const Outputs& results) {
    const KeyRange visible = begin();
    const int keys = most_tile_keys(p_);
    for (int first = visible.begin / keys * keys; first < visible.end; first += keys) {
      for_next_tile_.clear();
      if (is_large(p_))
        enqueue_next({first + keys, lesser(keys, visible.end - first - keys)}, results);
      attend(KeyTile(unit_, first, keys, kGrain));
    }
    for (int i = 0; i < std::ssize(all_rows_); ++i) write_row(i, results);
  }

 private:
  int order() const { return static_cast<int>(directions_.size()); }
  int strips() const { return strips_in(rows_); }

  // Returns the keys that the rows may see.
  KeyRange begin() {
    const Lines statistics = unit_.by_head(saved_.row_stats);
    for (int i = 0; i < std::ssize(all_rows_); ++i) {
      TangentRow<Real>& terms =
          buffers_.terms[i] = {RowStatistics<Real>::of(statistics[all_rows_[i]]), {}, 0, 0};
      for (int n = 0; n < order() && order() > 1; ++n)
        terms.t_lse[n] = unit_.by_head(directions_[n].t_lse)[all_rows_[i]].template get<Real>();
    }
    buffers_.values.clear(std::ssize(all_rows_));
    pack_rows<Format>(unit_.by_query(p_.q), rows_, p_.dim, buffers_.primal.q);
    for (int n = 0; n < order(); ++n) {
      const Operand& t_q = directions_[n].t_q;
      if (t_q.present) pack_rows<Format>(unit_.by_query(t_q), rows_, p_.dim, buffers_.moved[n].q);
    }
    RangeSummary seen;
    for (int strip = 0; strip < strips(); ++strip) {
      summaries_[strip] = summarize(unit_, strip_of(rows_, strip));
      seen.add(summaries_[strip].ranges.any);
    }
    return seen.any.empty() ? KeyRange{0, 0} : seen.any;
  }

  // The next tile, or after the last what `write_row` needs.
  void enqueue_next(TokenSpan keys, const Outputs& results) {
    for (const Operand* x :
         {&saved_.out, &saved_.out_residue, &results.out, &results.out_residue}) {
      if (x->present && keys.count <= 0)
        enqueue(for_next_tile_, unit_.by_query(*x), unit_.group, queries_of(rows_), p_.v_dim);
    }
    enqueue_keys(for_next_tile_, unit_, 1, keys);
    for (const Tangents& t : directions_) enqueue_key_tangents(for_next_tile_, unit_, t, keys);
    for_next_tile_.spread_over(kPrefetchShare * static_cast<double>(rows_.size()) *
                               (p_.dim + p_.v_dim) * most_tile_keys(p_));
  }

  // Returns the values, or null.
  M pack(const KeyTile& tile, const Operand& k, const Operand& v,
         const TangentOperands<Real>& to) const {
    const int count = tile.count();
    if (k.present)
      pack_keys_transposed<Format>(KeyLines::of_keys(unit_, tile, k).list(p_.dim), count,
                                   buffers_.staging, to.k);
    if (!v.present) return {};
    pack_keys<Format>(KeyLines::of_values(unit_, tile, v).list(p_.v_dim), 0, count, to.v);
    return Format::across(to.v, count, p_.v_dim, to.v_across);
  }

  void attend(const KeyTile& tile) {
    TileDropout dropout(unit_, tile);
    M v;
    std::array<M, kMaxDirections> t_v;
    for (int strip = 0; strip < strips(); ++strip) {
      std::span<const Row> rows = strip_of(rows_, strip);
      RowsSummary summary = summaries_[strip];
      if (p_.masked_rows != nullptr) apply_mask_function(unit_, tile, rows, summary);
      const Columns columns = tile.visible_columns(summary, rows);
      if (columns.empty()) continue;
      if (v.data == nullptr) {
        v = pack(tile, p_.k, p_.v, buffers_.primal);
        for (int n = 0; n < order(); ++n)
          t_v[n] = pack(tile, directions_[n].t_k, directions_[n].t_v, buffers_.moved[n]);
      }
      for (const Band& band : tile.bands(summary, rows, columns)) {
        const i64 first = i64{strip} * kStripRows + band.first;
        multiply_keys(tile, band, first);
        LogitTangents<Real> logits(unit_, tile, band.columns, directions_);
        if (order() > 1) {
          weigh<2, false>(band, first, logits, dropout);
        } else if (logits.are_linear() && !p_.has_dropout()) {
          weigh<1, true>(band, first, logits, dropout);
        } else {
          weigh<1, false>(band, first, logits, dropout);
        }
        add_values(buffers_.primal.scores, v, band, first);
        for (int n = 0; n < order(); ++n) add_values(buffers_.moved[n].scores, t_v[n], band, first);
      }
    }
  }

  void multiply_keys(const KeyTile& tile, const Band& band, i64 first) {
    PrefetchQueue queue(&for_next_tile_);
    enqueue_terms(queue, unit_, band.rows, tile, band.columns);
    for (const Tangents& t : directions_)
      enqueue_scores(queue, unit_, t.t_bias, band.rows, tile, band.columns);
    queue.spread_over(1.0 * band.count() * band.columns.keys * p_.dim);
    const auto& x = buffers_.primal;
    const auto& t = buffers_.moved;
    sum_products<Format>({{x.q, x.k}}, first, band, p_.dim, x.scores, &queue);
    for (int n = 0; n < order(); ++n)
      sum_products<Format>({{t[n].q, x.k}, {x.q, t[n].k}}, first, band, p_.dim, t[n].scores,
                           &queue);
    if (order() > 1)
      sum_products<Format>({{t[0].q, t[1].k}, {t[1].q, t[0].k}}, first, band, p_.dim,
                           buffers_.second_dots, &queue);
  }

  // In place, the dot products and their tangents become TangentWeights. The usual case, with
  // linear logits and no dropout, is plain.
  template <int kOrder, bool kPlain>
  HWY_NOINLINE void weigh(const Band& band, i64 first, LogitTangents<Real>& logits,
                          TileDropout& dropout) const {
    // A group has a row for each lane, so that the rows share their reductions.
    for (int group = 0; group < band.count(); group += kWidth) {
      const int count = lesser(kWidth, band.count() - group);
      std::array<V, kWidth> sums{}, rounded_sums{};
      for (int i = 0; i < count; ++i)
        weigh_row<kOrder, kPlain>(band, group + i, first, logits, dropout, sums[i],
                                  rounded_sums[i]);
      std::array<Real, kWidth> totals, rounded_totals;
      const V total = sum_of_each(sums.data(), count);
      store_as<Real>(total, totals.data());
      store_as<Real>(Format::kDepth > 1 ? sum_of_each(rounded_sums.data(), count) : total,
                     rounded_totals.data());
      for (int i = 0; i < count; ++i) {
        buffers_.terms[first + group + i].sum += totals[i];
        buffers_.terms[first + group + i].rounded_sum += rounded_totals[i];
      }
    }
  }

  template <int kOrder, bool kPlain>
  HWY_INLINE void weigh_row(const Band& band, int i, i64 first, LogitTangents<Real>& logits,
                            TileDropout& dropout, V& total, V& rounded_total) const {
    const int width = band.columns.width();
    const bool drops = !kPlain && p_.has_dropout();
    const TangentRow<Real>& terms = buffers_.terms[first + i];
    Real* const x = buffers_.primal.scores[i];
    const std::array<Real*, kMaxDirections> t{buffers_.moved[0].scores[i],
                                              buffers_.moved[kOrder - 1].scores[i]};
    const auto row = logits.compute(band.rows[i], x);
    TileDropout::RowMask<Real> mask{};
    if (drops) mask = dropout.row_mask<Real>(band.rows[i], band.columns);
    const V shift = splat(terms.statistics.shift);
    const V log_sum = splat(terms.statistics.log_sum);
    V sum = splat<Real>(0);
    V rounded_sum = sum;
    for (int j = 0; j < width; j += kWidth) {
      const V weight = bounded_exp((load_as<Real>(x + j) - shift) - log_sum);
      const auto by = row.at(j);
      const PairTangent<V> u = row.tangent(0, t[0], j);
      TangentWeights<V> weights =
          first_order_weights<Math>(weight, kPlain ? u.dot + u.added : by.logit_tangent(0, u));
      if constexpr (kOrder == 2) {
        const PairTangent<V> w = row.tangent(1, t[1], j);
        const V dot = load_as<Real>(buffers_.second_dots[i] + j) * splat(row.scale);
        weights = second_order_weights<Math>(weight, by.logit_tangent(0, u) - splat(terms.t_lse[0]),
                                             by.logit_tangent(1, w) - splat(terms.t_lse[1]),
                                             by.second_logit_tangent(u, w, dot));
      }
      const V rounded = Format::rounded(weights.of_value);
      sum = sum + weights.of_value;
      if constexpr (Format::kDepth > 1) rounded_sum = rounded_sum + rounded;
      const auto dropped = drops ? mask.dropped(j) : hn::MaskFalse(Tag<Real>());
      store_as<Real>(hn::IfThenZeroElse(dropped, rounded), x + j);
      for (int n = 0; n < kOrder; ++n)
        store_as<Real>(hn::IfThenZeroElse(dropped, weights.of_tangent[n]), t[n] + j);
    }
    total = sum;
    rounded_total = rounded_sum;
  }

  void add_values(M weights, M values, const Band& band, i64 first) {
    if (values.data == nullptr) return;
    const Columns& own = band.columns;
    Format::round_along(weights, band.count(), own.width(), weights);
    matmul<Format>(weights.from(0, own.skipped / Format::kDepth),
                   values.from((own.begin + own.skipped) / Format::kDepth),
                   buffers_.values.from(first), {band.count(), p_.v_dim, own.seen_range().size()},
                   Result::kAdd, &for_next_tile_);
  }

  Real sink_term(const Row& row, const TangentRow<Real>& terms) const {
    if (!p_.sinks.present) return 0;
    const Real weight =
        terms.statistics.weight_of(unit_.by_head(p_.sinks)[row].template get<Real>());
    return sink_tangent(weight, order(), terms.t_lse.data(), [&](int n) {
      const Operand& t_sinks = directions_[n].t_sinks;
      return t_sinks.present ? unit_.by_head(t_sinks)[row].template get<Real>() : 0;
    });
  }

  void write_row(int i, const Outputs& results) const {
    const Row& row = all_rows_[i];
    const TangentRow<Real>& terms = buffers_.terms[i];
    const Real of_sink = sink_term(row, terms);
    if (results.lse.present)
      unit_.by_head(results.lse)[row].set(0, static_cast<Real>(terms.sum + of_sink));
    Real* const values = buffers_.values[i];
    const auto add_output = [&](const Operand& part, Real kept) HWY_ATTR {
      const Line line = unit_.by_query(part)[row];
      Real* const out = buffers_.staging[0];
      load_row(line.data, line.type, line.stride, p_.v_dim, out);
      const V taken = splat(static_cast<Real>(terms.rounded_sum + of_sink));
      for (int e = 0; e < p_.v_dim; e += kWidth)
        store_as<Real>(
            hn::NegMulAdd(taken, load_as<Real>(out + e), load_as<Real>(values + e) * splat(kept)),
            values + e);
    };
    add_output(saved_.out, static_cast<Real>(p_.keep_scale));
    if (size_of(p_.q.type) == 2) add_output(saved_.out_residue, 1);
    if (!terms.statistics.has_logits) std::fill_n(values, p_.v_dim, 0);
    const Line to = unit_.by_query(results.out)[row];
    store_row<Real>(values, 1, p_.v_dim, to.data, to.type, to.stride);
    if (results.out_residue.present)
      write_residue<Real>(values, 1, p_.v_dim, to, unit_.by_query(results.out_residue)[row]);
  }

  const PreparedProblem& p_;
  const Unit& unit_;
  const Outputs& saved_;
  std::span<const Tangents> directions_;
  const TangentBuffers<Real>& buffers_;
  std::span<const Row> all_rows_, rows_;  // With padding, and without.
  std::array<RowsSummary, kMaxStrips> summaries_;
  PrefetchQueue for_next_tile_;
};

template <class Format>
void tangent_in(const Problem& given, const Outputs& saved, const Derivatives& derivatives,
                const Outputs& results, const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  TangentPlan<Real> plan(given, derivatives, context, workspace);
  workspace.check_fits();
  if (total_rows(given) == 0) return;
  const PreparedProblem p = plan.preparation.run(given, context);
  plan.schedule.make(p, context);
  for (const Operand& x : {results.out, results.out_residue})
    prepare_to_fill(x, extents_of(p, "THE"));
  parallel_for(plan.schedule.tickets(), Subnormals::kFlush, [&](i64 index, int worker) {
    const ForwardTask task = plan.schedule.task(index);
    const TangentBuffers<Real>& buffers = plan.buffers[worker];
    for (int i = 0; i < task.bundle; ++i) {
      const Unit unit(p, task.unit + i, worker);
      TangentBlock<Format>(unit, saved, derivatives.directions, buffers,
                           unit.rows(task.first_row, task.rows, buffers.rows))
          .run(results);
    }
  });
  plan.preparation.entries.finish(p, results, 0);
}

}  // namespace

void run_tangent(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
                 const Outputs& results, const Context& context) {
  with_format(p.q.type, [&]<class Format>(Format) {
    tangent_in<Format>(p, saved, derivatives, results, context);
  });
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

size_t tangent_workspace(const Problem& p, const Derivatives& derivatives, const Context& context) {
  return planned_bytes<TangentPlan>(p, derivatives, context);
}

void tangent(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
             const Outputs& results, const Context& context) {
  TRUEATTN_DISPATCH_PRODUCTS(p.q.type == DType::kBFloat16, run_tangent)
  (p, saved, derivatives, results, context);
}

}  // namespace trueattn::cpu
#endif
