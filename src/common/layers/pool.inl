// The window shape: max and mean pooling. Each call fills a span of one line of the destination,
// for the planes that the lanes work on, so a gradient is gathered and rounded once.
//
// The back end's class Planes gives V, `kSpan` and `kLine`, the longest span and the longest piece
// of a source line, `read(array, z, y, range, line)`, after which line[i] is the value at
// range.begin + i, and `write(array, z, y, range, values)`. An index travels in a V as
// `index_bits`.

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

  TRUEATTN_INLINE PoolForward(const PoolProblem& p, const Planes& planes)
      : p_(p), planes_(planes) {}

  TRUEATTN_INLINE void run(int z, int y, Range span) {
    for (int i = 0; i < Planes::length(span); ++i) {
      values_[i] = Maximum ? minus_infinity<V>() : V(0);
      if constexpr (Maximum) indices_[i] = index_bits<V>(-1);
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
        values_[i] = values_[i] / (divisor(span.begin + i) * scale);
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
        // A sum for each piece keeps the rounding error of a large window small.
        V value = Maximum ? values_[i] : V(0);
        V index = Maximum ? indices_[i] : V(0);
        for (int tap = taps.end - 1; tap >= taps.begin; --tap) {
          const int input = x.input(span.begin + i, tap);
          const V element = line_[input - piece.begin];
          if constexpr (Maximum) {
            const auto wins = either(value <= element, is_nan(element));
            value = select(wins, element, value);
            index = select(wins, index_bits<V>(line_index + input), index);
          } else {
            value = mul_add(element, scale, value);
          }
        }
        values_[i] = Maximum ? value : values_[i] + value;
        if constexpr (Maximum) indices_[i] = index;
      }
    }
  }

  const PoolProblem& p_;
  const Planes& planes_;
  typename Planes::Line line_;
  V values_[Planes::kSpan], indices_[Planes::kSpan];
};

template <bool Maximum, class Planes>
class PoolBackward {
 public:
  using V = typename Planes::V;

  TRUEATTN_INLINE PoolBackward(const PoolProblem& p, const Planes& planes)
      : p_(p), planes_(planes) {}

  TRUEATTN_INLINE void run(int z, int y, Range span) {
    for (int i = 0; i < Planes::length(span); ++i) sums_[i] = V(0);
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
        const V share = Maximum ? line_[i] : line_[i] / divisor(begin + i);
        const V index = Maximum ? indices_[i] : V(0);
        for (int tap = taps.begin; tap < taps.end; ++tap) {
          const int input = x.input(begin + i, tap);
          V& sum = sums_[Planes::kSpan == 1 ? 0 : input - span.begin];
          if constexpr (Maximum) {
            sum = sum + select(same_bits(index, index_bits<V>(line_index + input)), share, V(0));
          } else {
            sum = sum + share;
          }
        }
      }
    }
  }

  const PoolProblem& p_;
  const Planes& planes_;
  typename Planes::Line line_, indices_;
  V sums_[Planes::kSpan];
};
