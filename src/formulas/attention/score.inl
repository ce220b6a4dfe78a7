// The score formula, for a scalar or a SIMD vector V.
//
// No include guard and no namespace: CPU code includes this once for each instruction set, inside
// that set's namespace. `Math` supplies tanh(x), abs(x) and fma(a, b, c) for V.

// scale * dot, or its soft cap.
template <class Math, class V>
struct Logit {
  V inner;  // scale, or scale / softcap
  V softcap;

  TRUEATTN_INLINE V plain(V dot) const { return dot * inner; }
  TRUEATTN_INLINE V plain_plus(V dot, V bias) const { return Math::fma(dot, inner, bias); }

  // In [-1, 1]. The backward pass keeps it for `cap_slope`.
  TRUEATTN_INLINE V squashed(V dot) const { return Math::tanh(dot * inner); }
  TRUEATTN_INLINE V capped(V squashed) const { return squashed * softcap; }

  // The derivative of the capped logit by scale * dot.
  TRUEATTN_INLINE static V cap_slope(V squashed, V one) { return one - squashed * squashed; }

  // `distance` is the query's position less the key's index.
  TRUEATTN_INLINE static V with_alibi(V logit, V minus_slope, V distance) {
    return Math::fma(minus_slope, Math::abs(distance), logit);
  }
};

// Dropout keeps a pair if this, of its query's words (a, b) and its key's (c, d), reaches the
// threshold.
template <class Words>
TRUEATTN_INLINE Words dropout_draw(Words a, Words b, Words c, Words d) {
  return a * c + b * d;
}
