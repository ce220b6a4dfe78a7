// One pass of pooling, in the form that both back ends run, and the geometry of its windows.
#pragma once

#include "formulas/layers/rows.h"

namespace trueattn::layers {

// Bounds padded sizes, strides and dilations, so that the sum of two fits an int.
constexpr int kMaxPoolSize = (1 << 30) - 1;

struct Range {
  int begin, end;

  TRUEATTN_INLINE int size() const { return end - begin; }
};

// Divides numbers in [0, 2^31) by a multiplication.
struct Divider {
  u64 factor;
  int shift;

  TRUEATTN_INLINE static Divider by(int divisor) {
    int shift = 31;
    while ((1LL << (shift - 31)) < divisor) ++shift;
    return {(1ULL << shift) / static_cast<u64>(divisor) + 1, shift};
  }

  TRUEATTN_INLINE int operator()(int x) const {
    return static_cast<int>(static_cast<u32>(x) * factor >> shift);
  }
};

// Takes a flat index apart, from its fastest axis on.
struct Digits {
  i64 rest;

  TRUEATTN_INLINE i64 take(i64 size) {
    if (size == 1) return 0;
    const i64 digit = rest % size;
    rest /= size;
    return digit;
  }
};

struct PoolAxis {
  int inputs, outputs;
  int window, stride, dilation;
  int before, after;  // Padding.
  Divider by_stride, by_dilation;

  // From a window's first tap to its last.
  TRUEATTN_INLINE int reach() const { return (window - 1) * dilation; }

  TRUEATTN_INLINE int input(int output, int tap) const {
    return output * stride - before + tap * dilation;
  }

  // The taps of one window that fall on `places`.
  TRUEATTN_INLINE Range taps(int output, Range places) const {
    const int start = input(output, 0);
    const auto taps_before = [&](int place) {
      if (place <= start) return 0;
      return place - start > reach() ? window : by_dilation(place - start + dilation - 1);
    };
    return {taps_before(places.begin), taps_before(places.end)};
  }
  TRUEATTN_INLINE Range taps(int output) const { return taps(output, {0, inputs}); }

  // The inputs from the first of these windows to the last.
  TRUEATTN_INLINE Range inputs_under(Range windows) const {
    return {greater(input(windows.begin, 0), 0),
            lesser(input(windows.end - 1, window - 1) + 1, inputs)};
  }

  // The windows that span one of `places`; a dilated one may still step over it.
  TRUEATTN_INLINE Range outputs_over(Range places) const {
    const int gap = places.begin + before - reach();
    return {gap > 0 ? by_stride(gap + stride - 1) : 0,
            lesser(by_stride(places.end - 1 + before) + 1, outputs)};
  }

  // What this axis gives to a mean's divisor. The overhang of a last window never counts.
  TRUEATTN_INLINE int counted(int output, bool with_padding) const {
    return taps(output, with_padding ? Range{-before, inputs + after} : Range{0, inputs}).size();
  }
};

// Each plane, an entry of the axes that are not pooled, is seen as three axes: z, y and x.
struct PoolProblem {
  DType type;
  bool backward, maximum;
  bool counts_padding;
  bool planes_are_inner;  // Whether the planes' fastest axis is faster in memory than x.
  double divisor;         // 0 if it differs between windows.
  double term_scale;      // A power of two that keeps a mean's sum from overflowing.
  Axes planes;
  PoolAxis z, y, x;
  // x and y, or d_y and d_x. Their strides are the planes', then those of z, y and x.
  Array source, destination, indices;

  TRUEATTN_INLINE int extent(const PoolAxis& axis) const {
    return backward ? axis.inputs : axis.outputs;
  }

  TRUEATTN_INLINE i64 x_stride(const Array& array) const { return array.stride[planes.rank + 2]; }

  TRUEATTN_INLINE i64 offset(const Array& array, i64 plane, int at_z, int at_y, int at_x) const {
    const i64* stride = array.stride + planes.rank;
    return planes.offset(array.stride, plane) + at_z * stride[0] + at_y * stride[1] +
           at_x * stride[2];
  }

  // What `indices` holds for the first input of a line.
  TRUEATTN_INLINE int line_index(int at_z, int at_y) const {
    return (at_z * y.inputs + at_y) * x.inputs;
  }
};

}  // namespace trueattn::layers
