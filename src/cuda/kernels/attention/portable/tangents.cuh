// What the portable kernels' two tangent passes have in common.
#pragma once

#include "cuda/kernels/attention/portable/tiles.cuh"
#include "cuda/kernels/attention/tangent_formulas.cuh"

namespace trueattn::cuda {

template <class Settings, class Real>
TRUEATTN_DEVICE Real function_slope(const PairScore<Real>& pair) {
  if constexpr (Settings::kScoreFunction) return Settings::slope(pair.at);
  return 1;
}

template <class Settings, class Real>
TRUEATTN_DEVICE LogitDerivatives<DeviceMath<Real>> derivatives_at(const PairScore<Real>& pair) {
  LogitDerivatives<DeviceMath<Real>> result{
      pair.score.slope, pair.score.curvature, function_slope<Settings>(pair), {}};
  if constexpr (Settings::kScoreFunction)
    repeat<HigherDerivative::kCount>(
        [&](int n) { result.higher[n] = Settings::higher(n, pair.at); });
  return result;
}

// One head's tangents of the bias and of ALiBi's slope. The bias's is read in place, in any layout.
template <class Settings>
class AddedTangent {
  using Real = RealOf<Settings::kType>;
  using StoredBias = StoredOf<Settings::kBiasType>;

 public:
  TRUEATTN_DEVICE AddedTangent(const Problem& p, const Tangents& t, const Entry& b, int head)
      : p_(p),
        t_(t),
        bias_(element<StoredBias>(t.t_bias, b, head)),
        slope_(t.t_alibi_slopes.present ? t.t_alibi_slopes.real<Real>(b, head) : 0) {}

  // A token past the end is like the last.
  TRUEATTN_DEVICE Real at(int query, int key, const PairScore<Real>& pair) const {
    Real added = 0;
    if (Settings::kBias && t_.t_bias.present) {
      const i64 place = lesser(query, p_.q_len - 1) * t_.t_bias.stride[1] +
                        lesser(key, p_.kv_len - 1) * t_.t_bias.stride[2];
      added = widen<Settings::kBiasType>(ptx::load_read_only<StoredBias>(bias_ + place));
    }
    return ScoreTerms{Settings::kScoreTerms}.has(Input::alibi_slopes)
               ? ptx::fma(-slope_, pair.distance, added)
               : added;
  }

 private:
  const Problem& p_;
  const Tangents& t_;
  const StoredBias* bias_;
  Real slope_;
};

// Which of a fragment's pairs are hidden or dropped, so that all the rest can be done pair by pair.
template <class Settings, class F>
class PairMarks {
  using Real = typename F::Real;

 public:
  template <class Tiles, class Place>
  TRUEATTN_DEVICE PairMarks(const Tiles& tiles, int column, TileClass tile, const Problem& p,
                            const Place& place) {
    tiles.template draw<F>(place.first_row, column, p,
                           [&](int q, int k, bool kept) { marks_.pair(q, k) = kept ? 1 : 0; });
    hide<Settings>(marks_, -1, tile, p, place);
  }

  TRUEATTN_DEVICE Real logit(int q, int k, const PairScore<Real>& pair) const {
    return marks_.pair(q, k) < 0 ? -infinity<Real>() : pair.logit;
  }
  TRUEATTN_DEVICE Real if_kept(int q, int k, Real x) const {
    return !Settings::kDropout || marks_.pair(q, k) > 0 ? x : 0;
  }

 private:
  F marks_;
};

// Starts to copy a tile of one head of q, d_out or a tangent of theirs, unless that is absent.
template <class Settings, class Tile>
TRUEATTN_DEVICE void copy_rows_of(Tile to, const Operand& x, const Entry& b, int head, int q_len,
                                  int columns, int first_query, int slice) {
  if (!x.present) return;
  to.template copy<Settings::kThreads, Settings::kVectors>(
      head_matrix<Tile::kType>(x, element<StoredOf<Tile::kType>>(x, b, 0, head), q_len, columns)
          .from(first_query, slice * Tile::kColumns));
}

// The same for k, v or a tangent of theirs. Only k and v may be paged.
template <class Settings, class Tile>
TRUEATTN_DEVICE void copy_keys_of(Tile to, const Operand& x, const Problem& p, const Entry& b,
                                  int head, int kv_len, int columns, int first_key, int slice,
                                  i64 page_stride = 0) {
  if (!x.present) return;
  copy_key_tile<Settings>(
      to,
      head_matrix<Tile::kType>(x, KeySource(p, b, head).row<StoredOf<Tile::kType>>(x), kv_len,
                               columns),
      first_key, slice * Tile::kColumns, p, Settings::kPaged ? PageTable(p, b) : PageTable{},
      page_stride);
}

}  // namespace trueattn::cuda
