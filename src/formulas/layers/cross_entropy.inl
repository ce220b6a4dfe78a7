// Cross-entropy from logits: -sum(target * log-softmax), with class indices read as one-hot
// targets.

// The fields of `row_stats`. Only the first row's divisor counts.
enum CrossEntropyStat { kMaxStat, kExcessStat, kMassStat, kDivisorStat };

// A target of 0 asks nothing of its logit, even of -inf.
template <class V>
TRUEATTN_INLINE V weighed(V target, V value) {
  return zero_if(target == V(0), target * value);
}

// A chunk's targets, smoothed and times their class weights.
template <class At>
struct Targets {
  using V = typename At::V;

  // Fills no tile, and leaves `any` false, if all are 0: so it is for most chunks of a vocabulary.
  TRUEATTN_INLINE void load(const RowProblem& p, const At& at) {
    const double smoothing = p.cross_entropy.label_smoothing;
    any = p.has(kTargets) || smoothing > 0 || at.holds_class();
    if (!any) return;
    if (p.has(kTargets)) {
      at.load(kTargets, values);
    } else {
      at.one_hot(values);
    }
    if (smoothing > 0) {
      const V kept(1 - smoothing);
      const V spread = V(smoothing) / V(p.columns.count);
      at.each([&](int i) TRUEATTN_BODY { values[i] = mul_add(values[i], kept, spread); });
    }
    if (p.has(kWeight)) {
      at.load(kWeight, weights);
      // Another row's class may be why the chunk is loaded, so a 0 stays 0 whatever its weight.
      at.each([&](int i) TRUEATTN_BODY { values[i] = weighed(values[i], weights[i]); });
    }
  }

  // 1, or 0 for a row that is ignored, or NaN for one whose index is no class.
  TRUEATTN_INLINE static V row_factor(const RowProblem& p, const At& at) {
    using Real = typename At::Real;
    if (!p.has(kIndices)) return V(1);
    return at.per_row([&](i64 row) TRUEATTN_BODY {
      const i64 column = class_of(p, row);
      if (column == kInvalidClass) return bits_as<float>(0x7fc00000U) * Real{1};
      return column == kIgnoredClass ? Real{0} : Real{1};
    });
  }

  typename At::Tile values, weights;
  bool any;
};

// Writes each row's loss and, if they are to be reduced, its share of a mean's divisor.
template <class At>
struct CrossEntropyForward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  using Real = typename At::Real;
  static constexpr bool kSummarizes = true;

  // `mass` sums the targets, and `score` the targets times (x - max).
  struct Summary {
    Exponentials<V> exponentials;
    V mass, score;

    TRUEATTN_INLINE V score_under(V max) const {
      return score + weighed(mass, below(exponentials.max, max));
    }
  };
  using Row = Summary;

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(kX, x);
    targets.load(p, at);
  }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    const auto exponentials = Exponentials<V>::of(at, x, unused_terms);
    if (!targets.any) return {exponentials, V(0), V(0)};
    const auto sums = at.template sums<2>([&](int i) TRUEATTN_BODY {
      const V target = targets.values[i];
      return Terms<V, 2>{{target, weighed(target, x[i] - exponentials.max)}};
    });
    return {exponentials, sums.at[0], sums.at[1]};
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const {
    const Exponentials<V> both = a.exponentials.merged(b.exponentials);
    return {both, a.mass + b.mass, a.score_under(both.max) + b.score_under(both.max)};
  }

  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const { row = summary; }

  TRUEATTN_INLINE void record(const At& at, const Row& row) const {
    const Normalizer<V> normalizer = row.exponentials.normalizer(false);
    const V factor = Targets<At>::row_factor(p, at);
    at.write(kY, weighed(factor, row.mass * normalizer.log_total() - row.score));
    if (p.cross_entropy.reduction != Reduction::kNone) at.write(kY, factor * class_weight(at), 1);
    if (!p.has(kStats)) return;
    at.write(kStats, normalizer.max, kMaxStat);
    at.write(kStats, normalizer.excess, kExcessStat);
    at.write(kStats, row.mass, kMassStat);
    at.write(kStats, V(1), kDivisorStat);
  }

  TRUEATTN_INLINE V class_weight(const At& at) const {
    if (!p.has(kIndices) || !p.has(kWeight)) return V(1);
    return at.per_row([&](i64 row) TRUEATTN_BODY {
      const i64 column = class_of(p, row);
      return column < 0 ? Real{0} : load_number<Real>(p[kWeight], p.column_offset(kWeight, column));
    });
  }

  typename At::Tile x, unused_terms;
  Targets<At> targets;
};

// Reduces the losses. This program sees one row, whose columns are the loss and the weight of each
// row of the logits.
template <class At>
struct CrossEntropyTotal : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  using Summary = Terms<V, 2>;
  using Row = Summary;
  static constexpr bool kSummarizes = true;

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(kX, losses);
    at.load(kX, shares, 1);
  }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    return at.template sums<2>([&](int i) TRUEATTN_BODY {
      return Summary{{losses[i], shares[i]}};
    });
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const { return a + b; }
  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const { row = summary; }

  TRUEATTN_INLINE void record(const At& at, const Row& row) const {
    const V divisor = p.cross_entropy.reduction == Reduction::kMean ? row.at[1] : V(1);
    at.write(kY, row.at[0] / divisor);
    if (p.has(kStats)) at.write(kStats, divisor, kDivisorStat);
  }

  typename At::Tile losses, shares;
};

template <class At>
struct CrossEntropyBackward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  static constexpr bool kApplies = true;

  struct Row {
    Normalizer<V> normalizer;
    V mass, factor, scale;
  };

  TRUEATTN_INLINE void begin(const At& at, Row& row) const {
    const V divisor(
        load_number<typename At::Real>(p[kStats], p.row_offset(kStats, 0, kDivisorStat)));
    const V factor = Targets<At>::row_factor(p, at);
    row = {Normalizer<V>::of(at.read(kStats, kMaxStat), at.read(kStats, kExcessStat)),
           at.read(kStats, kMassStat), factor, factor * at.read(kDY) / divisor};
  }

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(kX, x);
    targets.load(p, at);
  }

  TRUEATTN_INLINE void apply(const At& at, const Row row, bool /*resident*/) {
    if (p.has(kDTargets)) store_target_gradient(at, row);
    if (!p.has(kDX)) return;
    const auto ignored = row.factor == V(0);
    const V max = row.normalizer.max;
    if (targets.any) {
      at.each([&](int i) TRUEATTN_BODY {
        const V term = exp_nonpositive(x[i] - max);
        x[i] = zero_if(
            ignored, row.normalizer.logit_gradient(term, row.mass, targets.values[i]) * row.scale);
      });
    } else {
      const V scale = row.normalizer.inverse * row.mass * row.scale;
      at.each([&](int i)
                  TRUEATTN_BODY { x[i] = zero_if(ignored, exp_nonpositive(x[i] - max) * scale); });
    }
    at.store(kDX, x);
  }

  TRUEATTN_INLINE void store_target_gradient(const At& at, const Row& row) {
    const V log_total = row.normalizer.log_total();
    const V scale = row.scale * V(1 - p.cross_entropy.label_smoothing);
    at.each([&](int i) TRUEATTN_BODY {
      const V weight = p.has(kWeight) ? targets.weights[i] * scale : scale;
      targets.weights[i] = weighed(weight, log_total - (x[i] - row.normalizer.max));
    });
    at.store(kDTargets, targets.weights);
  }

  typename At::Tile x;
  Targets<At> targets;
};
