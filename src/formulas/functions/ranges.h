// Interval arithmetic: each function's result holds all results of its namesake in `operations`.
#pragma once

#include "formulas/functions/operations.h"

namespace trueattn::functions {

constexpr i64 kMostInteger = 0x7fffffffffffffff, kLeastInteger = -kMostInteger - 1;

// The integers low <= x <= high.
struct Range {
  i64 low = kLeastInteger, high = kMostInteger;

  bool operator==(const Range&) const = default;
  TRUEATTN_INLINE bool is_point() const { return low == high; }
  TRUEATTN_INLINE bool holds(i64 x) const { return low <= x && x <= high; }
  TRUEATTN_INLINE bool is_within(Range other) const {
    return other.low <= low && high <= other.high;
  }
  TRUEATTN_INLINE Range with(Range other) const {
    return {lesser(low, other.low), greater(high, other.high)};
  }
  TRUEATTN_INLINE Range clamped_to(Range other) const {
    return {clamped(low, other.low, other.high), clamped(high, other.low, other.high)};
  }
};

namespace intervals {

// For a function that is monotonic in each operand.
template <class Function>
TRUEATTN_INLINE Range by_corners(Range x, Range y, Function f) {
  const auto along = [&](i64 a) {
    const i64 first = f(a, y.low), last = f(a, y.high);
    return Range{lesser(first, last), greater(first, last)};
  };
  return along(x.low).with(along(x.high));
}

// What overflows wraps around, and may then be anything. The margin is for the doubles' rounding.
TRUEATTN_INLINE bool fits(double size) { return size < 9.2e18; }

TRUEATTN_INLINE double magnitude(Range x) {
  return greater(-static_cast<double>(x.low), static_cast<double>(x.high));
}

TRUEATTN_INLINE Range add(Range x, Range y) {
  return fits(magnitude(x) + magnitude(y)) ? Range{x.low + y.low, x.high + y.high} : Range{};
}

TRUEATTN_INLINE Range negate(Range x) {
  return x.low == kLeastInteger ? Range{} : Range{-x.high, -x.low};
}

TRUEATTN_INLINE Range subtract(Range x, Range y) { return add(x, negate(y)); }

TRUEATTN_INLINE Range multiply(Range x, Range y) {
  if (!fits(magnitude(x) * magnitude(y))) return {};
  return by_corners(x, y, [](i64 a, i64 b) { return a * b; });
}

TRUEATTN_INLINE Range power(Range /*x*/, Range /*y*/) { return {}; }

TRUEATTN_INLINE Range abs(Range x) {
  if (x.low == kLeastInteger) return {};
  return {x.holds(0) ? 0 : x.low > 0 ? x.low : -x.high, greater(-x.low, x.high)};
}

template <class Divide>
TRUEATTN_INLINE Range quotient(Range x, Range y, Divide divide) {
  return y.holds(0) || x.low == kLeastInteger ? x.with(negate(x)) : by_corners(x, y, divide);
}

TRUEATTN_INLINE Range floor_divide(Range x, Range y) {
  return quotient(x, y, [](i64 a, i64 b) { return operations::floor_divide(a, b); });
}

TRUEATTN_INLINE Range trunc_divide(Range x, Range y) {
  return quotient(x, y, [](i64 a, i64 b) { return operations::trunc_divide(a, b); });
}

TRUEATTN_INLINE Range floor_remainder(Range x, Range y) {
  if (y.low <= 0) return y.with(negate(y));
  if (!y.is_point() || !floor_divide(x, y).is_point()) return {0, y.high - 1};
  return {operations::floor_remainder(x.low, y.low), operations::floor_remainder(x.high, y.low)};
}

TRUEATTN_INLINE Range trunc_remainder(Range x, Range y) {
  return x.low < 0 ? y.with(negate(y)) : floor_remainder(x, y);
}

TRUEATTN_INLINE Range minimum(Range x, Range y) {
  return {lesser(x.low, y.low), lesser(x.high, y.high)};
}

TRUEATTN_INLINE Range maximum(Range x, Range y) {
  return {greater(x.low, y.low), greater(x.high, y.high)};
}

TRUEATTN_INLINE Range truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

TRUEATTN_INLINE Range less(Range x, Range y) { return truth(x.high < y.low, x.low >= y.high); }

TRUEATTN_INLINE Range less_equal(Range x, Range y) {
  return truth(x.high <= y.low, x.low > y.high);
}

TRUEATTN_INLINE Range equal(Range x, Range y) {
  return truth(x.with(y).is_point(), x.high < y.low || y.high < x.low);
}

TRUEATTN_INLINE Range not_equal(Range x, Range y) {
  const Range same = equal(x, y);
  return {1 - same.high, 1 - same.low};
}

// All numbers with no more bits than one of these.
TRUEATTN_INLINE Range same_width(Range x, Range y) {
  const Range both = x.with(y);
  i64 ones = greater(both.high, ~both.low);
  for (int shift = 1; shift < 64; shift *= 2) ones |= ones >> shift;
  return {both.low < 0 ? ~ones : 0, ones};
}

TRUEATTN_INLINE Range bit_and(Range x, Range y) {
  if (x.is_point() && y.is_point()) return {x.low & y.low, x.low & y.low};
  if (x.low < 0 && y.low < 0) return same_width(x, y);
  return {0, lesser(x.low < 0 ? kMostInteger : x.high, y.low < 0 ? kMostInteger : y.high)};
}

TRUEATTN_INLINE Range bit_or(Range x, Range y) {
  if (x.is_point() && y.is_point()) return {x.low | y.low, x.low | y.low};
  const Range any = same_width(x, y);
  return {any.low < 0 ? any.low : greater(x.low, y.low), any.high};
}

TRUEATTN_INLINE Range bit_xor(Range x, Range y) {
  return x.is_point() && y.is_point() ? Range{x.low ^ y.low, x.low ^ y.low} : same_width(x, y);
}

TRUEATTN_INLINE Range shift_left(Range x, Range y) {
  return y.is_within({0, 62}) ? multiply(x, {i64{1} << y.low, i64{1} << y.high}) : Range{};
}

TRUEATTN_INLINE Range shift_right(Range x, Range y) {
  return by_corners(x, y.is_within({0, 63}) ? y : Range{0, 63},
                    [](i64 a, i64 b) { return a >> b; });
}

TRUEATTN_INLINE Range wrap(Range x, Range low, Range ones) {
  const Range all{low.low, low.low + ones.low};
  return x.is_within(all) ? x : all;
}

TRUEATTN_INLINE Range index(Range x, Range sizes) {
  const i64 size = sizes.low;
  if (x.is_within({0, size - 1})) return x;
  if (x.is_within({-size, -1})) return {x.low + size, x.high + size};
  if (x.low >= 0 && x.low >= size) return {-1, -1};
  return {x.is_within({-size, size - 1}) ? 0 : -1, size - 1};
}

TRUEATTN_INLINE Range where(Range condition, Range x, Range y) {
  return !condition.holds(0) ? x : condition.is_point() ? y : x.with(y);
}

}  // namespace intervals
}  // namespace trueattn::functions
