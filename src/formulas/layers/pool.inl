// The window shape: max and mean pooling. Each call fills a span of one line of the destination,
// for the planes that the lanes work on, so a gradient is gathered and rounded once.
//
// The back end's class Planes gives V and `kGroups`, the V's that share each step of the geometry;
// `kSpan` and `kLine`, the longest span and the longest piece of a source line; `read(array, z, y,
// range, line)`, after which line[i][g] is a value at range.begin + i; and `write(array, z, y,
// range, slots)`. An index travels in a V as `index_bits`.

// The values at one place.
template <class V, int Groups>
struct Slot {
  static_assert(Groups == 1 || Groups == 4);
  V at[Groups];

  TRUEATTN_INLINE V& operator[](int group) { return at[group]; }
  TRUEATTN_INLINE const V& operator[](int group) const { return at[group]; }

  template <class Body>
  TRUEATTN_INLINE static void each(const Body& body) {
    body(0);
    if constexpr (Groups > 1) body(1), body(2), body(3);
  }

  TRUEATTN_INLINE void fill(V value) {
    each([&](int g) TRUEATTN_BODY { at[g] = value; });
  }
};

// The part of a mean's divisor that is the same along a line of windows.
template <class V>
struct MeanDivisor {
  TRUEATTN_INLINE MeanDivisor(const PoolProblem& p, int z, int y)
      : p(p),
        line(p.divisor != 0
                 ? V(p.divisor)
                 : V(p.z.counted(z, p.counts_padding)) * V(p.y.counted(y, p.counts_padding))) {}

  // 1 for a window that holds nothing.
  TRUEATTN_INLINE V operator()(int x) const {
    return p.divisor != 0 ? line : larger(line * V(p.x.counted(x, p.counts_padding)), V(1));
  }

  const PoolProblem& p;
  V line;
};

// Visits a window from its last element to its first, so that the first of equals, or the first
// NaN, is the one that stays.
template <bool Maximum, class Planes>
class PoolForward {
 public:
  using V = typename Planes::V;
  using Values = Slot<V, Planes::kGroups>;

  TRUEATTN_INLINE PoolForward(const PoolProblem& p, const Planes& planes)
      : p_(p), planes_(planes) {}

  TRUEATTN_INLINE void run(int z, int y, Range span) {
    for (int i = 0; i < Planes::length(span); ++i) {
      values_[i].fill(Maximum ? minus_infinity<V>() : V(0));
      if constexpr (Maximum) indices_[i].fill(index_bits<V>(-1));
    }
    const Range z_taps = p_.z.taps(z);
    const Range y_taps = p_.y.taps(y);
    for (int z_tap = z_taps.end - 1; z_tap >= z_taps.begin; --z_tap) {
      for (int y_tap = y_taps.end - 1; y_tap >= y_taps.begin; --y_tap) {
        take_line(p_.z.input(z, z_tap), p_.y.input(y, y_tap), span);
      }
    }
    if constexpr (!Maximum) {
      const MeanDivisor<V> divisor(p_, z, y);
      const V scale(p_.term_scale);
      for (int i = 0; i < Planes::length(span); ++i) {
        const V factor = V(1) / (divisor(span.begin + i) * scale);
        Values::each([&](int g) TRUEATTN_BODY { values_[i][g] = values_[i][g] * factor; });
      }
    }
    if (p_.destination.present) planes_.write(p_.destination, z, y, span, values_);
    if (Maximum && p_.indices.present) planes_.write(p_.indices, z, y, span, indices_);
  }

 private:
  TRUEATTN_INLINE void take_line(int z, int y, Range span) {
    const PoolAxis x = p_.x;
    const Range inputs = x.inputs_under(span);
    const int line_index = p_.line_index(z, y);
    const V scale(p_.term_scale);
    for (int end = inputs.end; end > inputs.begin; end -= Planes::kLine) {
      const Range piece{greater(inputs.begin, end - Planes::kLine), end};
      planes_.read(p_.source, z, y, piece, line_);
      for (int i = 0; i < Planes::length(span); ++i) {
        const Range taps = x.taps(span.begin + i, piece);
        const int start = x.input(span.begin + i, 0);
        if constexpr (Maximum) {
          take_maximum(i, taps, start - piece.begin, x.dilation, line_index + piece.begin);
        } else {
          take_sum(i, taps, start - piece.begin, x.dilation, scale);
        }
      }
    }
  }

  // Tap t is at start + t * step in the piece of the line.
  TRUEATTN_INLINE void take_maximum(int i, Range taps, int start, int step, int piece_index) {
    Values best;
    Values index;
    Values::each([&](int g) TRUEATTN_BODY {
      best[g] = values_[i][g];
      index[g] = indices_[i][g];
    });
    for (int tap = taps.end - 1; tap >= taps.begin; --tap) {
      const int place = start + tap * step;
      const auto& elements = line_[place];
      const V here = index_bits<V>(piece_index + place);
      Values::each([&](int g) TRUEATTN_BODY {
        const auto wins = either(best[g] <= elements[g], is_nan(elements[g]));
        best[g] = select(wins, elements[g], best[g]);
        index[g] = select(wins, here, index[g]);
      });
    }
    Values::each([&](int g) TRUEATTN_BODY {
      values_[i][g] = best[g];
      indices_[i][g] = index[g];
    });
  }

  // A sum for each piece keeps the rounding error of a large window small.
  TRUEATTN_INLINE void take_sum(int i, Range taps, int start, int step, V scale) {
    Values sum;
    sum.fill(V(0));
    for (int tap = taps.end - 1; tap >= taps.begin; --tap) {
      const auto& elements = line_[start + tap * step];
      Values::each([&](int g) TRUEATTN_BODY { sum[g] = mul_add(elements[g], scale, sum[g]); });
    }
    Values::each([&](int g) TRUEATTN_BODY { values_[i][g] = values_[i][g] + sum[g]; });
  }

  const PoolProblem& p_;
  const Planes& planes_;
  typename Planes::Line line_;
  Values values_[Planes::kSpan], indices_[Planes::kSpan];
};

template <bool Maximum, class Planes>
class PoolBackward {
 public:
  using V = typename Planes::V;
  using Values = Slot<V, Planes::kGroups>;

  TRUEATTN_INLINE PoolBackward(const PoolProblem& p, const Planes& planes)
      : p_(p), planes_(planes) {}

  TRUEATTN_INLINE void run(int z, int y, Range span) {
    for (int i = 0; i < Planes::length(span); ++i) sums_[i].fill(V(0));
    const Range z_outputs = p_.z.outputs_over({z, z + 1});
    const Range y_outputs = p_.y.outputs_over({y, y + 1});
    for (int z_output = z_outputs.begin; z_output < z_outputs.end; ++z_output) {
      if (p_.z.taps(z_output, {z, z + 1}).size() == 0) continue;
      for (int y_output = y_outputs.begin; y_output < y_outputs.end; ++y_output) {
        if (p_.y.taps(y_output, {y, y + 1}).size() == 0) continue;
        take_line(z_output, y_output, span, p_.line_index(z, y));
      }
    }
    planes_.write(p_.destination, z, y, span, sums_);
  }

 private:
  TRUEATTN_INLINE void take_line(int z, int y, Range span, int line_index) {
    const PoolAxis x = p_.x;
    const Range outputs = x.outputs_over(span);
    const MeanDivisor<V> divisor(p_, z, y);
    for (int begin = outputs.begin; begin < outputs.end; begin += Planes::kLine) {
      const Range piece{begin, lesser(begin + Planes::kLine, outputs.end)};
      planes_.read(p_.source, z, y, piece, line_);
      if constexpr (Maximum) planes_.read(p_.indices, z, y, piece, indices_);
      for (int i = 0; i < piece.size(); ++i) {
        const Range taps = x.taps(begin + i, span);
        const V factor = Maximum ? V(1) : V(1) / divisor(begin + i);
        Values share;
        Values index;
        Values::each([&](int g) TRUEATTN_BODY {
          share[g] = Maximum ? line_[i][g] : line_[i][g] * factor;
          if constexpr (Maximum) index[g] = indices_[i][g];
        });
        for (int tap = taps.begin; tap < taps.end; ++tap) {
          const int input = x.input(begin + i, tap);
          const V here = index_bits<V>(line_index + input);
          Values& sum = sums_[Planes::kSpan == 1 ? 0 : input - span.begin];
          Values::each([&](int g) TRUEATTN_BODY {
            if constexpr (Maximum) {
              sum[g] = sum[g] + zero_unless(same_bits(index[g], here), share[g]);
            } else {
              sum[g] = sum[g] + share[g];
            }
          });
        }
      }
    }
  }

  const PoolProblem& p_;
  const Planes& planes_;
  typename Planes::Line line_, indices_;
  Values sums_[Planes::kSpan];
};
