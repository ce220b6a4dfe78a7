// Softmax and log-softmax, and the sums of exponentials that cross-entropy shares with them.

// x - max, which is 0 at an infinite maximum too.
template <class V>
TRUEATTN_INLINE V below(V x, V max) {
  return zero_if(x == max, x - max);
}

// What turns a row's logits into probabilities. `excess` is the sum of exp(x - max), less 1.
template <class V>
struct Normalizer {
  V max, excess, inverse;

  TRUEATTN_INLINE static Normalizer of(V max, V excess) {
    return {max, excess, V(1) / (V(1) + excess)};
  }

  TRUEATTN_INLINE V log_total() const { return log_1_plus(excess); }

  // probability * mass - target: the gradient of -sum(target * log-softmax). A probability near 1
  // has lost its distance from 1, which `excess` still holds.
  TRUEATTN_INLINE V logit_gradient(V term, V mass, V target) const {
    const V probability = term * inverse;
    return select(probability > V(0.5), mass - target - mass * (excess * inverse),
                  mul_add(probability, mass, -target));
  }
};

// The terms that equal 1 are counted apart from the rest, whose sum they would swallow: the
// log-softmax of a dominant logit is minus that sum.
template <class V>
struct Exponentials {
  V max, ties, rest;

  // Leaves exp(x - max) in `terms`. The maximum is at least the lowest finite
  // number, so a chunk that is all -inf adds nothing.
  template <class At>
  TRUEATTN_INLINE static Exponentials of(const At& at, const typename At::Input& x,
                                         typename At::Tile& terms) {
    const V max = at.maximum(x);
    const auto sums = at.template sums<2>([&](int i) TRUEATTN_BODY {
      const V logit = x[i];
      const auto tie = logit == max;
      const V term = exp_nonpositive(below(logit, max));
      terms[i] = term;
      return Terms<V, 2>{{zero_unless(tie, V(1)), zero_if(tie, term)}};
    });
    return {max, sums.at[0], sums.at[1]};
  }

  // The same with no ties told apart, which is faster, and enough for a softmax of finite logits.
  template <class At>
  TRUEATTN_INLINE static Exponentials of(const At& at, const typename At::Input& x,
                                         typename At::Tile& terms, const SoftmaxOptions& options) {
    if (options.log || options.share_infinity) return of(at, x, terms);
    const V max = at.maximum(x);
    return {max, V(0), sum_of(at, [&](int i) TRUEATTN_BODY {
              return terms[i] = exp_nonpositive(x[i] - max);
            })};
  }

  // The factor that moves these terms under a maximum that is no smaller.
  TRUEATTN_INLINE V decay(V new_max) const { return exp_nonpositive(below(max, new_max)); }

  TRUEATTN_INLINE Exponentials merged(const Exponentials& other) const {
    const V new_max = larger(max, other.max);
    const Exponentials a = under(new_max);
    const Exponentials b = other.under(new_max);
    return {new_max, a.ties + b.ties, a.rest + b.rest};
  }

  TRUEATTN_INLINE Exponentials under(V new_max) const {
    const auto stays = max == new_max;
    return {new_max, zero_unless(stays, ties), (rest + zero_if(stays, ties)) * decay(new_max)};
  }

  // NaN for a row that is all -inf, and for one with +inf unless that is to be shared.
  TRUEATTN_INLINE Normalizer<V> normalizer(bool share_infinity) const {
    const V excess = select(ties + rest == V(0), not_a_number<V>(), ties - V(1) + rest);
    return Normalizer<V>::of(max, share_infinity ? excess : excess + max * V(0));
  }
};

template <class At>
struct SoftmaxForward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  using Row = Normalizer<V>;
  using Summary = Exponentials<V>;
  static constexpr bool kSummarizes = true;
  static constexpr bool kApplies = true;

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) { at.load(kX, x); }
  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    return Summary::of(at, x, terms, p.softmax);
  }
  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const { return a.merged(b); }

  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const {
    row = summary.normalizer(p.softmax.share_infinity);
  }

  TRUEATTN_INLINE void apply(const At& at, const Row row, bool resident) {
    if (p.softmax.log) {
      const V log_total = row.log_total();
      at.produce(kY, x, [&](int /*i*/, V value) TRUEATTN_BODY {
        return below(value, row.max) - log_total;
      });
    } else if (resident) {
      at.produce(kY, x, [&](int i, V /*value*/) TRUEATTN_BODY { return terms[i] * row.inverse; });
    } else {
      at.produce(kY, x, [&](int /*i*/, V value) TRUEATTN_BODY {
        return exp_nonpositive(below(value, row.max)) * row.inverse;
      });
    }
    at.store(kY, x);
  }

  typename At::Input x;
  typename At::Tile terms;
};

// Works from the logits if it has them, else from the output, whose terms already sum to 1.
template <class At>
struct SoftmaxBackward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  static constexpr bool kSummarizes = true;
  static constexpr bool kApplies = true;

  // `sum` is that of d_y for log-softmax, and of d_y times the terms for softmax.
  struct Summary {
    Exponentials<V> exponentials;
    V sum;
  };
  struct Row {
    Normalizer<V> normalizer;
    V sum;
  };

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(p.has(kX) ? kX : kY, x);
    at.load(kDY, d_y);
  }

  // For an output `max` is 0.
  TRUEATTN_INLINE void find_terms(const At& at, V max) {
    if (p.has(kX) || p.softmax.log) {
      at.each([&](int i) TRUEATTN_BODY { terms[i] = exp_nonpositive(below(x[i], max)); });
    } else {
      at.each([&](int i) TRUEATTN_BODY { terms[i] = x[i]; });
    }
  }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    if (!p.has(kX)) find_terms(at, V(0));
    const auto exponentials = p.has(kX) ? Exponentials<V>::of(at, x, terms, p.softmax)
                                        : Exponentials<V>{V(0), V(0), V(0)};
    if (p.softmax.log)
      return {exponentials, sum_of(at, [&](int i) TRUEATTN_BODY { return d_y[i]; })};
    return {exponentials, sum_of(at, [&](int i) TRUEATTN_BODY { return terms[i] * d_y[i]; })};
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const {
    const Exponentials<V> both = a.exponentials.merged(b.exponentials);
    if (p.softmax.log) return {both, a.sum + b.sum};
    return {both, a.sum * a.exponentials.decay(both.max) + b.sum * b.exponentials.decay(both.max)};
  }

  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const {
    row = {p.has(kX) ? summary.exponentials.normalizer(p.softmax.share_infinity)
                     : Normalizer<V>{V(0), V(0), V(1)},
           summary.sum};
  }

  TRUEATTN_INLINE void apply(const At& at, const Row row, bool resident) {
    const Normalizer<V>& normalizer = row.normalizer;
    if (!resident) find_terms(at, normalizer.max);
    if (!p.softmax.log) {
      const V mean = row.sum * normalizer.inverse;
      at.produce(kDX, d_y, [&](int i, V d_value) TRUEATTN_BODY {
        return terms[i] * normalizer.inverse * (d_value - mean);
      });
    } else if (p.has(kX)) {
      at.produce(kDX, d_y, [&](int i, V d_value) TRUEATTN_BODY {
        return normalizer.logit_gradient(terms[i], -row.sum, -d_value);
      });
    } else {
      at.produce(kDX, d_y, [&](int i, V d_value) TRUEATTN_BODY {
        return mul_add(terms[i], -row.sum, d_value);
      });
    }
    at.store(kDX, d_y);
  }

  typename At::Input x, d_y;
  typename At::Tile terms;
};
