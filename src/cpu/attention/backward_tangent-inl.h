// The tangent of the backward pass, on a band's scores.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_BACKWARD_TANGENT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_BACKWARD_TANGENT_INL_H_
#undef TRUEATTN_CPU_ATTENTION_BACKWARD_TANGENT_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_BACKWARD_TANGENT_INL_H_
#endif

#include "cpu/attention/dropout-inl.h"
#include "cpu/attention/function_gradients-inl.h"
#include "cpu/attention/logit_tangents-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Each matrix comes in with the first thing named, and leaves with the second.
template <class Real>
struct TangentScores {
  Matrix<Real> dots;         // Then the tangents of the kept weights.
  Matrix<Real> t_dots;       // Then the kept weights.
  Matrix<Real> d_weights;    // Then the tangents of the dot products' gradients.
  Matrix<Real> t_d_weights;  // Then those gradients.
  Matrix<Real> t_d_scores;   // Only written, and may be null.
};

template <class Real>
HWY_NOINLINE void differentiate_twice(const Unit& unit, const KeyTile& tile, const Band& band,
                                      const Tangents& direction, const RowTerms<Real>* terms,
                                      const RowTangents<Real>* tangents, TangentScores<Real> x,
                                      TileDropout& dropout, FunctionGradients<Real>* function) {
  using V = Vec<Real>;
  const bool drops = unit.problem.has_dropout();
  const bool has_shares =
      function != nullptr && !unit.problem.compiled->plan().score.shares.empty();
  const V keep_scale = splat(static_cast<Real>(unit.problem.keep_scale));
  const int keys = band.columns.keys;
  LogitTangents<Real> logits(unit, tile, band.columns, {&direction, 1});
  std::array<Real, size_t{ShareWeight::kCount} * kMaxTileKeys> storage;
  const Matrix<Real> share_weights{storage.data(), kMaxTileKeys};
  for (int i = 0; i < band.count(); ++i) {
    const auto row = logits.compute(band.rows[i], x.dots[i]);
    TileDropout::RowMask<Real> mask{};
    if (drops) mask = dropout.row_mask<Real>(band.rows[i], band.columns);
    const RowTerms<Real> own = terms[i];
    const RowTangents<Real> moved = tangents[i];
    for (int j = 0; j < keys; j += kLanes<Real>) {
      const auto dropped = drops ? mask.dropped(j) : hn::MaskFalse(Tag<Real>());
      const auto kept = [&](V value) HWY_ATTR __attribute__((always_inline)) {
        return hn::IfThenZeroElse(dropped, value);
      };
      const V weight =
          bounded_exp((load_as<Real>(x.dots[i] + j) - splat(own.shift)) - splat(own.log_sum));
      const BackwardTangent<VectorMath<Real>> pair(
          weight, row.at(j), row.tangent(0, x.t_dots[i], j), splat(moved.lse),
          {kept(load_as<Real>(x.d_weights[i] + j) * keep_scale), splat(own.mean)},
          {kept(load_as<Real>(x.t_d_weights[i] + j) * keep_scale), splat(moved.mean)});
      store_as<Real>(kept(pair.t_weight), x.dots[i] + j);
      store_as<Real>(kept(weight), x.t_dots[i] + j);
      store_as<Real>(pair.t_d_dot, x.d_weights[i] + j);
      store_as<Real>(pair.d_dot, x.t_d_weights[i] + j);
      if (x.t_d_scores.data != nullptr) store_as<Real>(pair.t_d_score, x.t_d_scores[i] + j);
      if (!has_shares) continue;
#pragma GCC unroll 4
      for (int n = 0; n < ShareWeight::kCount; ++n)
        store_as<Real>(pair.share_weights[n], share_weights[n] + j);
    }
    if (has_shares)
      function->add_shares(logits.function(), band.rows[i], band.columns, share_weights);
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
