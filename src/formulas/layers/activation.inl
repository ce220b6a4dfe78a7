// The activations and their slopes. Each is written in exp(-|x|), which cannot overflow, and keeps
// its relative accuracy in the tails.

template <class V, class... Rest>
TRUEATTN_INLINE V polynomial(V x, V highest, double next, Rest... rest) {
  const V sum = mul_add(highest, x, V(next));
  if constexpr (sizeof...(Rest) == 0) {
    return sum;
  } else {
    return polynomial(x, sum, rest...);
  }
}

// Past this every gate below is exactly 0 or 1, even in float64. Limiting the gate's factor to it
// avoids infinity times zero.
constexpr double kSaturation = 1024;

// NaN stays NaN.
template <class V>
TRUEATTN_INLINE V at_least(V x, double bound) {
  return select(x < V(bound), V(bound), x);
}

template <class V>
TRUEATTN_INLINE V saturated(V x) {
  return select(x > V(kSaturation), V(kSaturation), at_least(x, -kSaturation));
}

// A function that rises from 0 to 1, and its derivative.
template <class V>
struct Gate {
  V value, slope;
};

template <class V>
TRUEATTN_INLINE Gate<V> logistic(V x) {
  const V e = exp_nonpositive(-abs(x));
  const V upper = reciprocal(V(1) + e);
  const V lower = e * upper;
  return {select(x < V(0), lower, upper), lower * upper};
}

// The logistic function of sqrt(8 / pi) * (x + 0.044715 x^3): half of one plus GELU's tanh.
template <class V>
TRUEATTN_INLINE Gate<V> cubic_logistic(V x) {
  constexpr double kLinear = 1.5957691216057308;
  constexpr double kCubic = kLinear * 0.044715;
  const V square = x * x;
  const Gate<V> gate = logistic(x * mul_add(square, V(kCubic), V(kLinear)));
  return {gate.value, gate.slope * mul_add(square, V(3 * kCubic), V(kLinear))};
}

// The normal distribution. Its tail beyond a is exp(-a^2 / 2) t P(4 t - 1/2), with t = 1 / (4 + a).
// P interpolates at Chebyshev nodes, for a up to 15 in float32 and 39 in float64.
template <class Real, class V>
TRUEATTN_INLINE Gate<V> normal(V x) {
  const V t = reciprocal(V(4) + abs(x));
  const V u = mul_add(t, V(4), V(-0.5));
  V fit;
  if constexpr (sizeof(Real) == 4) {
    fit = polynomial(u, V(0.06428589343), 0.04838310897, -0.200560856, -0.2253422607, 0.2408128774,
                     0.9664989682, 1.492186454, 1.548546732, 1.215793188, 0.7552851386);
  } else {
    fit = polynomial(u, V(-0.00460877063540671067), 0.0123506446372795074, -0.00381462478359336533,
                     -0.0197877007503345614, 0.0188089290820921684, 0.0173956080990026139,
                     -0.0331256837638540649, -0.0102849287646374352, 0.0484506016238368025,
                     0.00293525701392291725, -0.0719723084643030774, -0.00195421964852436391,
                     0.118320396030459918, 0.0341361570501709175, -0.208744755915766119,
                     -0.222700311962256328, 0.241286046819387837, 0.966345198262005159,
                     1.49217486367818875, 1.54854960296881794, 1.21579328394378199,
                     0.75528513041575153);
  }
  const V bell = exp_nonpositive(x * V(-0.5) * x);
  const V tail = fit * t * bell;
  return {select(x < V(0), tail, V(1) - tail), bell * V(0.3989422804014327)};
}

template <Activation Kind, class Real, class V>
TRUEATTN_INLINE Gate<V> gate_of(V x) {
  if constexpr (Kind == Activation::kSilu) {
    return logistic(x);
  } else if constexpr (Kind == Activation::kGelu) {
    return normal<Real>(x);
  } else {
    return cubic_logistic(x);
  }
}

template <Activation Kind, class Real, class V>
TRUEATTN_INLINE V activate(V x, V alpha) {
  if constexpr (Kind == Activation::kRelu) {
    return zero_if(x <= V(0), x);
  } else if constexpr (Kind == Activation::kSigmoid) {
    return logistic(x).value;
  } else if constexpr (Kind == Activation::kTanh) {
    const V e = expm1_nonpositive(abs(x) * V(-2));
    return copy_sign(e * reciprocal(V(2) + e), x);
  } else if constexpr (Kind == Activation::kElu) {
    return select(x > V(0), x, alpha * expm1_nonpositive(-abs(x)));
  } else {
    return at_least(x, -kSaturation) * gate_of<Kind, Real>(x).value;
  }
}

template <Activation Kind, class Real, class V>
TRUEATTN_INLINE V activation_gradient(V x, V d_y, V alpha) {
  if constexpr (Kind == Activation::kRelu) {
    return zero_if(x <= V(0), d_y);
  } else if constexpr (Kind == Activation::kSigmoid) {
    return d_y * logistic(x).slope;
  } else if constexpr (Kind == Activation::kTanh) {
    return d_y * (logistic(x + x).slope * V(4));
  } else if constexpr (Kind == Activation::kElu) {
    return select(x > V(0), d_y, d_y * (alpha * exp_nonpositive(-abs(x))));
  } else {
    const V limited = saturated(x);
    const Gate<V> gate = gate_of<Kind, Real>(limited);
    return d_y * mul_add(limited, gate.slope, gate.value);
  }
}

template <class At, bool Backward>
struct ActivationMap : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using typename RowProgram<At>::Row;
  using V = typename At::V;
  static constexpr bool kApplies = true;

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(kX, x);
    if constexpr (Backward) at.load(kDY, d_y);
  }

  TRUEATTN_INLINE void apply(const At& at, const Row& /*row*/, bool /*resident*/) {
    const Activation kind = p.activation.kind;
    if (kind == Activation::kRelu) map<Activation::kRelu>(at);
    if (kind == Activation::kSigmoid) map<Activation::kSigmoid>(at);
    if (kind == Activation::kTanh) map<Activation::kTanh>(at);
    if (kind == Activation::kElu) map<Activation::kElu>(at);
    if (kind == Activation::kSilu) map<Activation::kSilu>(at);
    if (kind == Activation::kGelu) map<Activation::kGelu>(at);
    if (kind == Activation::kGeluTanh) map<Activation::kGeluTanh>(at);
    at.store(Backward ? kDX : kY, x);
  }

  template <Activation Kind>
  TRUEATTN_INLINE void map(const At& at) {
    const V alpha(p.activation.alpha);
    using Real = typename At::Real;
    if constexpr (Backward) {
      at.produce(kDX, x, d_y, [&](int /*i*/, V value, V d_value) TRUEATTN_BODY {
        return activation_gradient<Kind, Real>(value, d_value, alpha);
      });
    } else {
      at.produce(kY, x, [&](int /*i*/, V value) TRUEATTN_BODY {
        return activate<Kind, Real>(value, alpha);
      });
    }
  }

  typename At::Input x, d_y;
};
