// The operations of score and mask functions, on one number. T is int, i64, float or double. None
// traps, whatever its operands: hidden pairs are computed too.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::operations {

template <class T>
inline constexpr bool kIsReal = static_cast<T>(0.5) != 0;

template <class T>
struct Wrapping {
  using Type = T;
};
template <>
struct Wrapping<int> {
  using Type = u32;
};
template <>
struct Wrapping<i64> {
  using Type = u64;
};

template <class T>
TRUEATTN_INLINE auto wrapping(T x) {
  return static_cast<typename Wrapping<T>::Type>(x);
}

template <class T>
TRUEATTN_INLINE T add(T x, T y) {
  return static_cast<T>(wrapping(x) + wrapping(y));
}

template <class T>
TRUEATTN_INLINE T subtract(T x, T y) {
  return static_cast<T>(wrapping(x) - wrapping(y));
}

template <class T>
TRUEATTN_INLINE T multiply(T x, T y) {
  return static_cast<T>(wrapping(x) * wrapping(y));
}

template <class T>
TRUEATTN_INLINE T negate(T x) {
  return static_cast<T>(-wrapping(x));
}

template <class T>
TRUEATTN_INLINE T abs(T x) {
  return x <= 0 ? subtract<T>(0, x) : x;
}

// Both keep a NaN.
template <class T>
TRUEATTN_INLINE T minimum(T x, T y) {
  return ((x < y) | (x != x)) ? x : y;
}

template <class T>
TRUEATTN_INLINE T maximum(T x, T y) {
  return ((x > y) | (x != x)) ? x : y;
}

template <class T>
TRUEATTN_INLINE int less(T x, T y) {
  return x < y ? 1 : 0;
}

template <class T>
TRUEATTN_INLINE int less_equal(T x, T y) {
  return x <= y ? 1 : 0;
}

template <class T>
TRUEATTN_INLINE int equal(T x, T y) {
  return x == y ? 1 : 0;
}

template <class T>
TRUEATTN_INLINE int not_equal(T x, T y) {
  return x != y ? 1 : 0;
}

template <class T>
TRUEATTN_INLINE T where(int condition, T x, T y) {
  return condition != 0 ? x : y;
}

template <class To, class From>
TRUEATTN_INLINE To convert(From x) {
  return static_cast<To>(x);
}

// Of integers. A divisor of 0 gives 0.

template <class T>
TRUEATTN_INLINE T trunc_divide(T x, T y) {
  return y == 0 ? 0 : y == -1 ? negate(x) : x / y;
}

template <class T>
TRUEATTN_INLINE T trunc_remainder(T x, T y) {
  return y == 0 || y == -1 ? 0 : x % y;
}

template <class T>
TRUEATTN_INLINE T floor_divide(T x, T y) {
  const T rest = trunc_remainder(x, y);
  return trunc_divide(x, y) - (rest != 0 && (rest < 0) != (y < 0) ? 1 : 0);
}

// Gives a remainder, real or not, the divisor's sign.
template <class T>
TRUEATTN_INLINE T floored(T rest, T y) {
  return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

template <class T>
TRUEATTN_INLINE T floor_remainder(T x, T y) {
  return floored(trunc_remainder(x, y), y);
}

// A negative exponent rounds toward 0.
template <class T>
TRUEATTN_INLINE T power(T x, T exponent) {
  if (exponent < 0 && x != 1 && x != -1) return 0;
  T result = 1;
  for (auto left = wrapping(exponent); left != 0; left /= 2, x = multiply(x, x)) {
    if (left % 2 != 0) result = multiply(result, x);
  }
  return result;
}

template <class T>
TRUEATTN_INLINE T bit_and(T x, T y) {
  return x & y;
}

template <class T>
TRUEATTN_INLINE T bit_or(T x, T y) {
  return x | y;
}

template <class T>
TRUEATTN_INLINE T bit_xor(T x, T y) {
  return x ^ y;
}

// A count that is negative or too large shifts everything out.
template <class T>
TRUEATTN_INLINE T shift_left(T x, T count) {
  return wrapping(count) < 8 * sizeof(T) ? static_cast<T>(wrapping(x) << count) : 0;
}

template <class T>
TRUEATTN_INLINE T shift_right(T x, T count) {
  return x >> (wrapping(count) < 8 * sizeof(T) ? count : static_cast<T>(8 * sizeof(T) - 1));
}

// Into the 2^n integers from `low` on, where `last` is 2^n - 1.
template <class T>
TRUEATTN_INLINE T wrap(T x, T low, T last) {
  return add<T>(subtract(x, low) & last, low);
}

// A place on an axis, or -1.
template <class T>
TRUEATTN_INLINE T index(T x, T size) {
  const T place = x < 0 ? add(x, size) : x;
  return wrapping(place) < wrapping(size) ? place : -1;
}

// Of reals.

template <class T>
TRUEATTN_INLINE T divide(T x, T y) {
  return x / y;
}

template <class T>
TRUEATTN_INLINE i64 to_integer(T x) {
  constexpr i64 kMost = 0x7fffffffffffffffLL;
  constexpr T kBeyond = 0x1p63;
  return x != x ? 0 : x >= kBeyond ? kMost : x <= -kBeyond ? -kMost - 1 : static_cast<i64>(x);
}

// A step of the chain rule. What has no gradient passes none on, even through a NaN.
template <class T>
TRUEATTN_INLINE T chain(T gradient, T slope) {
  const T product = gradient * slope;
  return gradient == 0 ? gradient : product;
}

}  // namespace trueattn::operations
