// For the tangent passes: a row's logits together with their derivatives.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_LOGIT_TANGENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_LOGIT_TANGENTS_INL_H_
#undef TRUEATTN_CPU_ATTENTION_LOGIT_TANGENTS_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_LOGIT_TANGENTS_INL_H_
#endif

#include "cpu/attention/logits-inl.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

#include "formulas/attention/tangent.inl"

// A factor is null if it is the tangent of an input that does not move.
template <class Real>
struct Factors {
  Matrix<Real> rows, keys;
};

// A band's part of the sum of some products of rows by transposed keys.
template <class Format, class Real = typename Format::Real>
HWY_NOINLINE void sum_products(std::initializer_list<Factors<Real>> terms, i64 first_row,
                               const Band& band, int depth, Matrix<Real> to, PrefetchQueue* queue) {
  Result result = Result::kOverwrite;
  for (const auto& [rows, keys] : terms) {
    if (rows.data == nullptr || keys.data == nullptr) continue;
    matmul<Format>(rows.from(first_row), keys.from(0, band.columns.begin), to,
                   {band.count(), band.columns.keys, depth}, std::exchange(result, Result::kAdd),
                   queue);
  }
  for (int i = 0; i < band.count() && result == Result::kOverwrite; ++i)
    std::fill_n(to[i], band.columns.width(), 0);
}

// What a row lacks is read from a block of zeros or ones, so that one loop serves every option.
template <class Real>
class LogitTangents {
  using V = Vec<Real>;
  using Values = std::array<Real, kMaxTileKeys>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  // Of a row. Loops copy it, so that their stores cannot alias it.
  struct Derivatives {
    Lanes slopes, curvatures, function_slopes;
    std::array<Lanes, HigherDerivative::kCount> higher;
    std::array<Lanes, kMaxDirections> added;
    Real scale;

    HWY_INLINE LogitDerivatives<VectorMath<Real>> at(int j) const {
      LogitDerivatives<VectorMath<Real>> result{
          load(slopes, j), load(curvatures, j), load(function_slopes, j), {}};
#pragma GCC unroll 8
      for (int n = 0; n < HigherDerivative::kCount; ++n) result.higher[n] = load(higher[n], j);
      return result;
    }

    // `t_dots` are those of the row along that direction.
    HWY_INLINE PairTangent<V> tangent(int direction, const Real* t_dots, int j) const {
      return {load_as<Real>(t_dots + j) * splat(scale), load(added[direction], j)};
    }
  };

  LogitTangents(const Unit& unit, const KeyTile& tile, const Columns& columns,
                std::span<const Tangents> directions)
      : unit_(unit),
        columns_(columns),
        first_key_(tile.first() + columns.begin),
        directions_(directions),
        logits_(unit, tile, columns) {
    zeros_.fill(0);
    ones_.fill(1);
    const Lanes zero{zeros_.data(), 0};
    const Lanes one{ones_.data(), 0};
    row_ = {one, zero, one, {}, {zero, zero}, static_cast<Real>(unit.problem.scale)};
    row_.higher.fill(zero);
  }
  LogitTangents(const LogitTangents&) = delete;
  LogitTangents& operator=(const LogitTangents&) = delete;

  // Turns the row's dot products into logits. The result holds until the next call.
  HWY_NOINLINE const Derivatives& compute(const Row& row, Real* dots) {
    if (unit_.terms.have_slope()) find_slopes(row, dots);
    for (int n = 0; n < std::ssize(directions_); ++n) {
      if (directions_[n].t_bias.present || directions_[n].t_alibi_slopes.present)
        find_added(row, n);
    }
    V unused;
    logits_.compute({&row, 1}, {dots, 0}, {}, &unused);
    if (!unit_.problem.has_score_function) return row_;
    const functions::Score& score = unit_.problem.compiled->plan().score;
    if (score.slope >= 0) row_.function_slopes = function()[score.slope];
    for (int n = 0; n < HigherDerivative::kCount; ++n) {
      if (score.higher[n] >= 0) row_.higher[n] = function()[score.higher[n]];
    }
    return row_;
  }

  // In the dot products and in what is added to them.
  bool are_linear() const { return !unit_.terms.have_slope() && !unit_.problem.has_score_function; }

  const Machine& function() const { return logits_.function(); }

 private:
  static HWY_INLINE V load(Lanes lanes, int j) { return load_as<Real>(lanes.at<Real>(j)); }

  HWY_NOINLINE void find_slopes(const Row& row, const Real* dots) {
    const auto policy = policy_of<Real>(unit_, unit_.terms);
    const auto query = query_of(policy, unit_, row);
    for (int j = 0; j < columns_.width(); j += kWidth) {
      const auto logit =
          policy.logit(load_as<Real>(dots + j), splat<Real>(0), query, first_key_ + j);
      store_as<Real>(logit.slope, &slopes_[j]);
      store_as<Real>(logit.curvature, &curvatures_[j]);
    }
    row_.slopes = {slopes_.data(), ~0};
    row_.curvatures = {curvatures_.data(), ~0};
  }

  HWY_NOINLINE void find_added(const Row& row, int direction) {
    const Tangents& t = directions_[direction];
    Real* const added = added_[direction].data();
    row_.added[direction] = {added, ~0};
    const int loaded = t.t_bias.present ? columns_.keys : 0;
    if (t.t_bias.present) {
      const Line line = unit_.by_head(t.t_bias).from(first_key_)[row];
      load_row(line.data, line.type, line.stride, loaded, added);
    }
    std::fill(added + loaded, added + columns_.width(), 0);
    if (!t.t_alibi_slopes.present) return;
    const auto query = query_of(policy_of<Real>(unit_, unit_.terms), unit_, row);
    const V t_slope = splat(unit_.by_head(t.t_alibi_slopes)[row].template get<Real>());
    for (int j = 0; j < columns_.width(); j += kWidth) {
      const V distance = VectorPolicy<Real>::distance(query, first_key_ + j);
      store_as<Real>(hn::NegMulAdd(t_slope, distance, load_as<Real>(added + j)), added + j);
    }
  }

  const Unit& unit_;
  Columns columns_;
  int first_key_;
  std::span<const Tangents> directions_;
  TileLogits<Real> logits_;
  Derivatives row_;
  std::array<Real, kBlockLanes> zeros_, ones_;
  Values slopes_, curvatures_;
  std::array<Values, kMaxDirections> added_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
