// A sum that any threads add to, in any order, with the same result: a fixed-point number that
// spans all of Real's range, as in Kulisch's accumulator. All zeros is the empty sum.
#pragma once

#include "formulas/scalar.h"

namespace trueattn {

template <class Real>
class ExactSum {
 public:
  // Takes up to 2^31 terms. add_to(i64* digit, i64 term) must be atomic.
  template <class AddTo>
  TRUEATTN_INLINE void add(Real x, AddTo add_to) {
    u64 bits;
    if constexpr (sizeof(Real) == 4) {
      bits = bits_as<u32>(x);
    } else {
      bits = bits_as<u64>(x);
    }
    const auto exponent = static_cast<int>(bits >> kFractionBits & kNotFinite);
    if (exponent == kNotFinite) return add_to(&not_finite_, (x < 0 ? 0 : 1) + (x > 0 ? 0 : kBase));
    if (exponent == 0) return;
    constexpr u64 kOne = u64{1} << kFractionBits;
    const u64 significand = bits % kOne + kOne;
    const int shift = exponent % kDigitBits;
    const u64 high = significand >> (kDigitBits - shift);
    const u64 parts[] = {(significand << shift) % kBase, high % kBase, high / kBase};
    for (int n = 0; n < kSpan; ++n) {
      const auto part = static_cast<i64>(parts[n]);
      if (part != 0) add_to(digits_ + exponent / kDigitBits + n, x < 0 ? -part : part);
    }
  }

  // Once all terms are in.
  TRUEATTN_INLINE double value() const {
    if (not_finite_ != 0) {
      const double infinity = power_of_two(1024);
      return (not_finite_ % kBase != 0 ? infinity : 0) - (not_finite_ / kBase != 0 ? infinity : 0);
    }
    double total = 0;
    for (int n = kDigits - 1; n >= 0; --n) {
      if (digits_[n] == 0) continue;
      // In two steps, since a double's lowest digit is worth less than any double.
      const int exponent = n * kDigitBits - kNotFinite / 2 - kFractionBits;
      total += static_cast<double>(digits_[n]) * power_of_two(exponent / 2) *
               power_of_two(exponent - exponent / 2);
    }
    return total;
  }

 private:
  static constexpr int kFractionBits = sizeof(Real) == 4 ? 23 : 52;
  static constexpr int kNotFinite = sizeof(Real) == 4 ? 0xff : 0x7ff;
  static constexpr int kDigitBits = 32;
  static constexpr i64 kBase = i64{1} << kDigitBits;
  static constexpr int kSpan = sizeof(Real) == 4 ? 2 : 3;  // The digits that one term reaches.
  static constexpr int kDigits = kNotFinite / kDigitBits + kSpan;

  TRUEATTN_INLINE static double power_of_two(int exponent) {
    return bits_as<double>(static_cast<u64>(exponent + 1023) << 52);
  }

  i64 digits_[kDigits];
  i64 not_finite_;  // Counts those that may be positive, and in its high half negative.
};

TRUEATTN_INLINE constexpr int exact_sum_bytes(DType real) {
  return real == DType::kFloat64 ? sizeof(ExactSum<double>) : sizeof(ExactSum<float>);
}

}  // namespace trueattn
