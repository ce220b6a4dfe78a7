// The score policy: how a dot product becomes a logit, and what hides it. The CPU, portable and
// Hopper kernels all call it, forward and backward, so they round alike.
//
// No include guard and no namespace: CPU code includes this once for each instruction set, inside
// that set's namespace. Include score.h first.

// Math::V is a Real, or a SIMD vector of them whose lanes stand for consecutive keys. Math supplies
// splat(real), tanh(v), abs(v), fma(a, b, c), and two functions of the first lane's key:
// distance(position, key), and for_keys(key, function of a key).
template <class Math>
class ScorePolicy {
 public:
  using Real = typename Math::Real;
  using V = typename Math::V;

  // What a kernel works out once for each head, and once for each query, to keep it out of the
  // loop.
  struct Head {
    V minus_slope, scale;
  };
  struct Query {
    QueryPlace at;
    Head head;
    int near;
    V far;
  };

  struct Logit {
    V value;
    V slope;      // The derivative by scale * dot. Kernels use it if ScoreTerms::have_slope.
    V curvature;  // The second derivative, for the tangent passes.
  };

  TRUEATTN_INLINE ScorePolicy(const Problem& p, ScoreTerms terms, Real inner_scale, Real softcap)
      : p_(p), terms_(terms), inner_(Math::splat(inner_scale)), softcap_(Math::splat(softcap)) {}

  TRUEATTN_INLINE Head head(const Entry& batch, int head) const {
    Head result{Math::splat(0), Math::splat(1)};
    if (terms_.has(Input::alibi_slopes))
      result.minus_slope = load<Input::alibi_slopes>({batch, head, 0, 0}) * Math::splat(-1);
    if (terms_.has(Input::scales)) result.scale = load<Input::scales>({batch, head, 0, 0});
    return result;
  }

  TRUEATTN_INLINE Query query(const QueryPlace& at, const Head& head) const {
    const SplitPosition position(at.position);
    return {at, head, position.near, Math::splat(static_cast<Real>(position.far))};
  }

  // Kernels stage the bias in tiles, so they pass its value. Its gradient is the logit's: nothing
  // may multiply the logit once the bias is in. `query` is set only if ScoreTerms::need_place.
  TRUEATTN_INLINE Logit logit(V dot, V bias, const Query& query, int key) const {
    Logit x{dot, Math::splat(1), Math::splat(0)};
    if (terms_.has(Input::scales)) x = {dot * query.head.scale, query.head.scale, x.curvature};
    if (terms_.has_softcap()) {
      const V squashed = Math::tanh(x.value * inner_);
      const V slope = x.slope * (Math::splat(1) - squashed * squashed);
      x = {squashed * softcap_, slope, slope * x.slope * squashed * Math::splat(-2) / softcap_};
      if (terms_.has(Input::bias)) x.value = x.value + bias;
    } else {
      x.value = terms_.has(Input::bias) ? Math::fma(x.value, inner_, bias) : x.value * inner_;
    }
    if (terms_.has(Input::alibi_slopes))
      x.value = Math::fma(query.head.minus_slope, distance(query, key), x.value);
    return x;
  }

  // What ALiBi's slope multiplies.
  TRUEATTN_INLINE static V distance(const Query& query, int key) {
    return Math::abs(Math::distance(query.near, key) + query.far);
  }

  // An input whose axes are among H, T and S, at a query and the keys from `key` on. Padding, which
  // may hold anything, reads as 0.
  template <Input Which>
  TRUEATTN_INLINE V load(const QueryPlace& at, int key = 0) const {
    constexpr int kHead = axis_index(Which, 'H'), kQuery = axis_index(Which, 'T'),
                  kKey = axis_index(Which, 'S');
    const Operand& operand = p_[Which];
    constexpr Types kTypes = spec_of(Which).types;
    static_assert(kTypes != Types::kBool && kTypes != Types::kWords, "expected floats or indices");
    const auto element = [&](i64 index) {
      return kTypes == Types::kIndex
                 ? static_cast<Real>(load_integer(operand.data, operand.type, index))
                 : load_real<Real>(operand.data, operand.type, index);
    };
    i64 row = operand.offset(at.batch);
    if constexpr (kHead >= 0) row += at.head * operand.stride[kHead];
    if constexpr (kQuery >= 0) {
      if (at.query >= EntryRanges(p_, at.batch).q_len) return Math::splat(0);
      row += at.query * operand.stride[kQuery];
    }
    if constexpr (kKey >= 0) {
      const int keys = EntryRanges(p_, at.batch).kv_len;
      return Math::for_keys(key, [&](int j) -> Real {
        return j < keys ? element(row + j * operand.stride[kKey]) : 0;
      });
    } else {
      return Math::splat(element(row));
    }
  }

 private:
  const Problem& p_;
  ScoreTerms terms_;
  V inner_, softcap_;
};

// Hides what a tile's class calls for. `scores` does it in its own layout, and must select and
// never add, so that hiding overrides a NaN.
template <bool MayHaveSegments, bool MayHaveMask, class Scores>
TRUEATTN_INLINE void hide_invisible(TileClass tile, Scores& scores) {
  if (tile.has(TileClass::kCutByRanges)) scores.hide_outside_ranges();
  if constexpr (MayHaveSegments) {
    if (tile.has(TileClass::kCutBySegments)) scores.hide_other_segments();
  }
  if constexpr (MayHaveMask) {
    if (tile.has(TileClass::kCutByMask)) scores.hide_masked();
  }
}

// Dropout keeps a pair if this, of its query's words (a, b) and its key's (c, d), reaches the
// threshold.
template <class Words>
TRUEATTN_INLINE Words dropout_draw(Words a, Words b, Words c, Words d) {
  return a * c + b * d;
}
