// The tangent passes at one pair, for the CPU and the GPU. A dot product, times the scale, becomes
// a score by the score policy, and the score becomes a logit by the function, if there is one.
//
// No include guard and no namespace, as in score.inl. Include tangent.h first. Math also supplies
// chain(x, y), which is x * y but 0 wherever x is.

// How a pair moves along one direction.
template <class V>
struct PairTangent {
  V dot;    // Times the scale.
  V added;  // The bias and ALiBi.
};

// What the backward pass knows at a pair, or the tangents of that.
template <class V>
struct WeightGradient {
  V of_weight;  // dO . v, after dropout.
  V row_term;   // dO . O - d_lse
};

template <class Math>
struct LogitDerivatives {
  using V = typename Math::V;

  V slope, curvature;  // Of the score, as in ScorePolicy::Logit.
  V function_slope;
  V higher[HigherDerivative::kCount];

  TRUEATTN_INLINE V score_tangent(const PairTangent<V>& t) const {
    return Math::fma(t.dot, slope, t.added);
  }

  TRUEATTN_INLINE V logit_tangent(int direction, const PairTangent<V>& t) const {
    return Math::chain(score_tangent(t), function_slope) +
           higher[HigherDerivative::kMotion + direction];
  }

  TRUEATTN_INLINE V slope_tangent(int direction, const PairTangent<V>& t) const {
    return Math::chain(score_tangent(t), higher[HigherDerivative::kCurvature]) +
           higher[HigherDerivative::kMotionOfSlope + direction];
  }

  // Along both directions. `dot` is the scaled dot product's own second derivative.
  TRUEATTN_INLINE V second_logit_tangent(const PairTangent<V>& u, const PairTangent<V>& w,
                                         V dot) const {
    const V of_score = Math::fma(u.dot * curvature, w.dot, dot * slope);
    return Math::chain(of_score, function_slope) +
           Math::chain(score_tangent(u), slope_tangent(1, w)) +
           Math::chain(score_tangent(w), higher[HigherDerivative::kMotionOfSlope]) +
           higher[HigherDerivative::kSecondMotion];
  }
};

// The forward tangent sums `of_value` times v, and for each direction `of_tangent` times its t_v,
// both after dropout. The row's sum of `of_value`, with the sink's, is the LSE's tangent, and takes
// that many outputs away.
template <class V>
struct TangentWeights {
  V of_value;
  V of_tangent[kMaxDirections];
};

// A pair of weight 0 gives zeros, whatever its tangents hold.
template <class Math, class V = typename Math::V>
TRUEATTN_INLINE TangentWeights<V> first_order_weights(V weight, V t_logit) {
  return {Math::chain(weight, t_logit), {weight, weight}};
}

// `u` and `w` are the logit's tangents less the LSE's.
template <class Math, class V = typename Math::V>
TRUEATTN_INLINE TangentWeights<V> second_order_weights(V weight, V u, V w, V second) {
  return {Math::chain(weight, Math::fma(u, w, second)),
          {Math::chain(weight, w), Math::chain(weight, u)}};
}

// The sink's `of_value`: it is one more logit, with no value. `t_lse` is 0 in a first derivative.
template <class Real, class SinkTangent>
TRUEATTN_INLINE Real sink_tangent(Real weight, int order, const Real* t_lse,
                                  const SinkTangent& t_sink) {
  Real term = weight;
  for (int n = 0; n < order; ++n) term = term == 0 ? 0 : term * (t_sink(n) - t_lse[n]);
  return term;
}

template <class Math>
struct BackwardTangent {
  using V = typename Math::V;

  V t_weight;  // Before dropout.
  V share_weights[ShareWeight::kCount];
  V t_d_score;       // For the bias and ALiBi's slopes.
  V d_dot, t_d_dot;  // Both still lack the scale.

  TRUEATTN_INLINE BackwardTangent(V weight, const LogitDerivatives<Math>& by,
                                  const PairTangent<V>& t, V t_lse, const WeightGradient<V>& d,
                                  const WeightGradient<V>& t_d)
      : t_weight(Math::chain(weight, by.logit_tangent(0, t) - t_lse)) {
    const V centered = d.of_weight - d.row_term;
    const V d_logit = Math::chain(weight, centered);
    const V t_d_logit =
        Math::chain(weight, t_d.of_weight - t_d.row_term) + Math::chain(t_weight, centered);
    const V d_score = Math::chain(d_logit, by.function_slope);
    share_weights[ShareWeight::kOfLogit] = t_d_logit;
    share_weights[ShareWeight::kOfSlope] = Math::chain(d_logit, by.score_tangent(t));
    share_weights[ShareWeight::kOfMotion] = d_logit;
    t_d_score =
        Math::chain(t_d_logit, by.function_slope) + Math::chain(d_logit, by.slope_tangent(0, t));
    d_dot = Math::chain(d_score, by.slope);
    t_d_dot = Math::chain(t_d_score, by.slope) + Math::chain(d_score, by.curvature * t.dot);
  }
};

// A row's share of the tangent of d_sinks. `t_sink` is less the LSE's tangent.
template <class Real>
TRUEATTN_INLINE Real sink_gradient_tangent(Real weight, Real t_sink, Real row_term,
                                           Real t_row_term) {
  return weight == 0 ? 0 : -weight * (t_sink * row_term + t_row_term);
}
