// Layer, RMS and batch normalisation.

// Where a mean is far larger than the spread, its rounding error is a good part of that spread.
// `shift` makes up for that error, in units of the deviation.
template <class V>
struct Standardizer {
  V mean, shift, inverse_deviation;

  template <class At>
  TRUEATTN_INLINE static Standardizer read(const At& at) {
    return {at.read(kStats, 0), at.read(kStats, 1), at.read(kStats, 2)};
  }

  template <class At>
  TRUEATTN_INLINE void write(const At& at) const {
    at.write(kStats, mean, 0);
    at.write(kStats, shift, 1);
    at.write(kStats, inverse_deviation, 2);
    at.write(kStats, V(0), 3);
  }

  TRUEATTN_INLINE V operator()(V x) const { return mul_add(x - mean, inverse_deviation, shift); }
};

template <class At>
TRUEATTN_INLINE void load_parameter(const RowProblem& p, const At& at, Role role,
                                    typename At::Tile& tile, typename At::V if_absent) {
  if (at.repeats_columns()) return;
  if (p.has(role)) {
    at.load(role, tile);
  } else {
    at.each([&](int i) TRUEATTN_BODY { tile[i] = if_absent; });
  }
}

template <class At>
TRUEATTN_INLINE void record_parameter_gradients(const RowProblem& p, const At& at,
                                                const Terms<typename At::V, 2>& sums) {
  if (p.has(kDBias)) at.write(kDBias, sums.at[0]);
  if (p.has(kDWeight)) at.write(kDWeight, sums.at[1]);
}

template <class At>
struct NormForward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  static constexpr bool kSummarizes = true;
  static constexpr bool kApplies = true;

  // The mean is pivot + offset, and `squares` sums the squared distances from it.
  struct Summary {
    V count, pivot, offset, squares;
  };
  struct Row {
    Standardizer<V> standardize;
    V squares, weight, bias;
  };

  TRUEATTN_INLINE void begin(const At& at, Row& row) const {
    const bool batch = p.norm.kind == Norm::kBatch;
    row.weight = batch && p.has(kWeight) ? at.read(kWeight) : V(1);
    row.bias = batch && p.has(kBias) ? at.read(kBias) : V(0);
    if (p.norm.use_running) {
      row.standardize = {at.read(kRunningMean), V(0), inverse_deviation(at.read(kRunningVariance))};
    }
  }

  TRUEATTN_INLINE V inverse_deviation(V variance) const {
    return V(1) / square_root(variance + V(p.norm.epsilon));
  }

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) { at.load(kX, x); }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    const V count(at.length());
    if (p.norm.kind == Norm::kRms) {
      return {count, V(0), V(0), sum_of(at, [&](int i) TRUEATTN_BODY { return x[i] * x[i]; })};
    }
    const V pivot = sum_of(at, [&](int i) TRUEATTN_BODY { return x[i]; }) / count;
    const auto sums = at.template sums<2>([&](int i) TRUEATTN_BODY {
      const V distance = x[i] - pivot;
      return Terms<V, 2>{{distance, distance * distance}};
    });
    const V offset = sums.at[0] / count;
    return {count, pivot, offset, at_least(sums.at[1] - offset * sums.at[0], 0)};
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const {
    const V count = a.count + b.count;
    const V gap = (b.pivot - a.pivot) + (b.offset - a.offset);
    const V step = gap * (b.count / count);
    return {count, a.pivot, a.offset + step, a.squares + b.squares + gap * step * a.count};
  }

  // Squares that overflow give NaN, where an inverse deviation of 0 would pass for a result.
  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const {
    const V mean = summary.pivot + summary.offset;
    const V inverse = inverse_deviation(summary.squares / summary.count);
    row.standardize = {mean, (mean - summary.pivot - summary.offset) * inverse,
                       mul_add(summary.squares, V(0), inverse)};
    row.squares = summary.squares;
  }

  TRUEATTN_INLINE void record(const At& at, const Row& row) const {
    if (p.has(kStats)) row.standardize.write(at);
    if (!p.has(kRunningMean) || p.norm.use_running) return;
    const V kept(1 - p.norm.momentum);
    const V momentum(p.norm.momentum);
    const V variance = row.squares / V(p.columns.count - 1);
    at.write(kRunningMean, mul_add(at.read(kRunningMean), kept, row.standardize.mean * momentum));
    at.write(kRunningVariance, mul_add(at.read(kRunningVariance), kept, variance * momentum));
  }

  TRUEATTN_INLINE void apply(const At& at, const Row row, bool /*resident*/) {
    if (p.norm.kind == Norm::kBatch) {
      const Standardizer<V> affine{row.standardize.mean,
                                   mul_add(row.standardize.shift, row.weight, row.bias),
                                   row.standardize.inverse_deviation * row.weight};
      at.produce(kY, x, [&](int /*i*/, V value) TRUEATTN_BODY { return affine(value); });
    } else {
      load_parameter(p, at, kWeight, weight, V(1));
      load_parameter(p, at, kBias, bias, V(0));
      at.produce(kY, x, [&](int i, V value) TRUEATTN_BODY {
        return mul_add(row.standardize(value), weight[i], bias[i]);
      });
    }
    at.store(kY, x);
  }

  typename At::Input x;
  typename At::Tile weight, bias;
};

// For a batch, whose parameters belong to rows, this also gives their gradients.
template <class At>
struct NormBackward : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  static constexpr bool kSummarizes = true;
  static constexpr bool kApplies = true;

  // The sums of the gradient, and of the gradient times the standardized x.
  using Summary = Terms<V, 2>;
  struct Row {
    Standardizer<V> standardize;
    V scale;
    Summary sums;
  };

  TRUEATTN_INLINE void begin(const At& at, Row& row) const {
    row.standardize = Standardizer<V>::read(at);
    row.scale = row.standardize.inverse_deviation;
    if (p.norm.kind == Norm::kBatch && p.has(kWeight)) row.scale = row.scale * at.read(kWeight);
  }

  TRUEATTN_INLINE bool has_column_weights() const {
    return p.norm.kind != Norm::kBatch && p.has(kWeight);
  }

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    at.load(kX, x);
    at.load(kDY, d_y);
    if (has_column_weights()) load_parameter(p, at, kWeight, weight, V(1));
  }

  // Calls use(gradient), where gradient(i, d_y[i]) is that of the standardized x, up to a scale.
  template <class Use>
  TRUEATTN_INLINE auto with_gradient(const Use& use) const {
    if (has_column_weights())
      return use([&](int i, V d_value) TRUEATTN_BODY { return d_value * weight[i]; });
    return use([](int /*i*/, V d_value) TRUEATTN_BODY { return d_value; });
  }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& row) {
    const Standardizer<V> standardize = row.standardize;
    return with_gradient([&](const auto& gradient) TRUEATTN_BODY {
      return at.template sums<2>([&](int i) TRUEATTN_BODY {
        const V term = gradient(i, d_y[i]);
        return Summary{{term, term * standardize(x[i])}};
      });
    });
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const { return a + b; }
  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const { row.sums = summary; }

  TRUEATTN_INLINE void record(const At& at, const Row& row) const {
    record_parameter_gradients(p, at, row.sums);
  }

  TRUEATTN_INLINE void apply(const At& at, const Row& row, bool /*resident*/) {
    const V scale = row.scale;
    if (p.norm.use_running) {
      at.produce(kDX, x, d_y,
                 [&](int /*i*/, V /*value*/, V d_value) TRUEATTN_BODY { return d_value * scale; });
    } else {
      const V count(p.columns.count);
      const Standardizer<V> standardize = row.standardize;
      const V mean = p.norm.kind == Norm::kRms ? V(0) : row.sums.at[0] / count;
      const V slope = -row.sums.at[1] / count;
      with_gradient([&](const auto& gradient) TRUEATTN_BODY {
        at.produce(kDX, x, d_y, [&](int i, V value, V d_value) TRUEATTN_BODY {
          return mul_add(standardize(value), slope, gradient(i, d_value) - mean) * scale;
        });
      });
    }
    at.store(kDX, x);
  }

  typename At::Input x, d_y;
  typename At::Tile weight;
};

// The gradients of parameters that belong to columns. Rows and columns have changed places here.
// Without x, as for a linear layer, there is only that of the bias.
template <class At>
struct NormParameters : RowProgram<At> {
  using RowProgram<At>::RowProgram;
  using RowProgram<At>::p;
  using V = typename At::V;
  using Summary = Terms<V, 2>;
  using Row = Summary;
  static constexpr bool kSummarizes = true;

  TRUEATTN_INLINE void load(const At& at, const Row& /*row*/) {
    if (p.has(kX)) at.load(kX, x);
    at.load(kDY, d_y);
    if (!p.has(kX) || at.repeats_columns()) return;
    at.load(kStats, mean, 0);
    at.load(kStats, shift, 1);
    at.load(kStats, inverse_deviation, 2);
  }

  TRUEATTN_INLINE Summary summarize(const At& at, const Row& /*row*/) {
    if (!p.has(kX)) return {{sum_of(at, [&](int i) TRUEATTN_BODY { return d_y[i]; }), V(0)}};
    return at.template sums<2>([&](int i) TRUEATTN_BODY {
      const Standardizer<V> standardize{mean[i], shift[i], inverse_deviation[i]};
      return Summary{{d_y[i], d_y[i] * standardize(x[i])}};
    });
  }

  TRUEATTN_INLINE Summary merge(const Summary& a, const Summary& b) const { return a + b; }
  TRUEATTN_INLINE void finish(const Summary& summary, Row& row) const { row = summary; }

  TRUEATTN_INLINE void record(const At& at, const Row& row) const {
    record_parameter_gradients(p, at, row);
  }

  typename At::Input x, d_y;
  typename At::Tile mean, shift, inverse_deviation;
};
