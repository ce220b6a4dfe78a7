// Vector helpers for all CPU kernels: conversions of rows, exp and tanh. `Real` is float or double.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_SIMD_INL_H_
#undef TRUEATTN_CPU_SIMD_INL_H_
#else
#define TRUEATTN_CPU_SIMD_INL_H_
#endif

#include <hwy/highway.h>

#include <array>
#include <limits>

#include "formulas/scalar.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

template <class Real>
using Tag = hn::ScalableTag<Real>;
template <class Real>
using Vec = hn::Vec<Tag<Real>>;
template <class Real>
inline constexpr int kLanes = HWY_MAX_LANES_D(Tag<Real>);
template <class Real>
inline constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real>
HWY_INLINE Vec<Real> splat(Real x) {
  return hn::Set(Tag<Real>(), x);
}

// One vector from elements stored as bfloat16_t, float16_t, float or double.
template <class Real, class Stored>
HWY_INLINE Vec<Real> load_as(const Stored* from) {
  if constexpr (hwy::IsSame<Real, Stored>()) {
    return hn::LoadU(Tag<Real>(), from);
  } else {
    const auto x = hn::PromoteTo(Tag<Real>(), hn::LoadU(hn::Rebind<Stored, Tag<Real>>(), from));
    if constexpr (hwy::IsSame<Stored, hwy::float16_t>() && HWY_TARGET == HWY_SSE2) {
      // Highway's stand-in for a missing instruction reads NaN and infinity as 2^16 and above.
      return hn::IfThenElse(hn::Abs(x) < splat(0x1p16F), x, hn::Or(x, splat(kInfinity<Real>)));
    }
    return x;
  }
}

// Each lane's nearest bfloat16, sign-extended. The processor's own conversion flushes subnormals.
HWY_INLINE Vec<int32_t> bfloat16_bits(Vec<float> x) {
  const Tag<int32_t> ints;
  const auto bits = hn::BitCast(ints, x);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(ints, 1));
  return hn::ShiftRight<16>(hn::IfThenElse(hn::RebindMask(ints, hn::IsNaN(x)),
                                           hn::Set(ints, 0x7fc00000),
                                           bits + hn::Set(ints, 0x7fff) + odd));
}

// Rounds to the nearest, ties to even.
template <class Real, class Stored>
HWY_INLINE void store_as(Vec<Real> x, Stored* to) {
  const hn::Rebind<Stored, Tag<Real>> stored;
  if constexpr (hwy::IsSame<Real, Stored>()) {
    hn::StoreU(x, stored, to);
  } else if constexpr (hwy::IsSame<Stored, hwy::bfloat16_t>()) {
    const auto high = hn::DemoteTo(hn::Rebind<int16_t, Tag<Real>>(), bfloat16_bits(x));
    hn::StoreU(hn::BitCast(stored, high), stored, to);
  } else {
    hn::StoreU(hn::DemoteTo(stored, x), stored, to);
  }
}

// Calls visit(Stored{}) with the C++ type of `type`, which must be no wider than Real, and a 16-bit
// type only if Real is float.
template <class Real, class Visit>
HWY_INLINE void with_stored_type(DType type, const Visit& visit) {
  if constexpr (hwy::IsSame<Real, double>()) {
    if (type == DType::kFloat64) return visit(double{});
  } else {
    if (type == DType::kBFloat16) return visit(hwy::bfloat16_t{});
    if (type == DType::kFloat16) return visit(hwy::float16_t{});
  }
  return visit(float{});
}

template <class Stored>
constexpr DType type_of() {
  if (hwy::IsSame<Stored, hwy::bfloat16_t>()) return DType::kBFloat16;
  if (hwy::IsSame<Stored, hwy::float16_t>()) return DType::kFloat16;
  return sizeof(Stored) == 4 ? DType::kFloat32 : DType::kFloat64;
}

// Calls visit(first lane) for vectors that cover `count` >= kLanes elements. The last may overlap.
template <class Real, class Visit>
HWY_INLINE void for_each_vector(int count, const Visit& visit) {
  const int last = count - kLanes<Real>;
  for (int i = 0; i < last; i += kLanes<Real>) visit(i);
  visit(last);
}

// Reads `count` elements that lie `stride` apart, and nothing beyond them.
template <class Real>
HWY_INLINE void load_row(const void* from, DType type, i64 stride, int count, Real* to) {
  if (stride != 1 || count < kLanes<Real>) {
    for (int i = 0; i < count; ++i) to[i] = load_real<Real>(from, type, i * stride);
    return;
  }
  with_stored_type<Real>(type, [&]<class Stored>(Stored) HWY_ATTR {
    for_each_vector<Real>(count, [&](int i) HWY_ATTR {
      store_as<Real>(load_as<Real>(static_cast<const Stored*>(from) + i), to + i);
    });
  });
}

// Writes factor * from[i], rounded to `type`, for `count` elements and nothing beyond them.
// A -0 counts as 0: hidden terms may or may not have been added to it.
template <class Real>
HWY_INLINE void store_row(const Real* from, Real factor, int count, void* to, DType type,
                          i64 stride) {
  if (stride != 1 || count < kLanes<Real>) {
    for (int i = 0; i < count; ++i) store_real<Real>(to, type, i * stride, (from[i] + 0) * factor);
    return;
  }
  with_stored_type<Real>(type, [&]<class Stored>(Stored) HWY_ATTR {
    for_each_vector<Real>(count, [&](int i) HWY_ATTR {
      store_as<Real>((load_as<Real>(from + i) + splat<Real>(0)) * splat(factor),
                     static_cast<Stored*>(to) + i);
    });
  });
}

// Lane i of the result combines the lanes of vectors[i], in the same order for any i and `count`.
// Overwrites the vectors.
template <class V, class Combine>
HWY_INLINE V reduce_each(V* vectors, int count, const Combine& combine) {
  const hn::DFromV<V> d;
  for (int lanes = kLanes<hn::TFromV<V>>; lanes > 1; lanes /= 2, count = (count + 1) / 2) {
    for (int i = 0; i < count; i += 2) {
      const V low = vectors[i];
      const V high = vectors[lesser(i + 1, count - 1)];
      vectors[i / 2] = combine(hn::ConcatEven(d, high, low), hn::ConcatOdd(d, high, low));
    }
  }
  return vectors[0];
}

template <class V>
HWY_INLINE V sum_of_each(V* vectors, int count) {
  return reduce_each(vectors, count, [](V a, V b) HWY_ATTR { return a + b; });
}

template <class V>
HWY_INLINE V max_of_each(V* vectors, int count) {
  return reduce_each(vectors, count, [](V a, V b) HWY_ATTR { return hn::Max(a, b); });
}

template <class V, class Real, size_t kCount>
HWY_INLINE V polynomial(V x, const std::array<Real, kCount>& highest_first) {
  V sum = splat(highest_first[0]);
#pragma GCC unroll 16
  for (size_t i = 1; i < kCount; ++i) sum = hn::MulAdd(sum, x, splat(highest_first[i]));
  return sum;
}

// exp(x) = power * (1 + rest * slope), with `power` a power of 2 and |rest| <= log(2) / 2.
template <class Real>
struct ExpParts {
  Vec<Real> power, rest, slope;

  // Below this, exp(x) is subnormal.
  static constexpr Real kLowest = sizeof(Real) == 4 ? -87.3 : -708.3;

  HWY_INLINE explicit ExpParts(Vec<Real> x) {
    constexpr bool kSingle = sizeof(Real) == 4;
    // Adding this leaves the rounded exponent, with its bias, in the low bits.
    const auto magic = splat<Real>(kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023);
    const auto biased = hn::MulAdd(x, splat<Real>(1.4426950408889634), magic);
    const auto exponent = biased - magic;
    const auto bits = hn::BitCast(hn::RebindToUnsigned<Tag<Real>>(), biased);
    power = hn::BitCast(Tag<Real>(), hn::ShiftLeft < kSingle ? 23 : 52 > (bits));
    // log(2) in two parts, the first short enough for an exact product.
    rest = hn::NegMulAdd(exponent, splat<Real>(kSingle ? 0.693359375 : 0.6931471803691238), x);
    rest = hn::NegMulAdd(exponent, splat<Real>(kSingle ? -2.1219444e-4 : 1.9082149292705877e-10),
                         rest);
    if constexpr (kSingle) {
      // A minimax fit: exp's relative error is below 1e-7 before rounding.
      slope = polynomial(rest, std::array{0.00829031412F, 0.0418979302F, 0.166676357F, 0.499991506F,
                                          0.999999702F});
    } else {
      slope = polynomial(rest, std::array{1 / 6227020800., 1 / 479001600., 1 / 39916800.,
                                          1 / 3628800., 1 / 362880., 1 / 40320., 1 / 5040.,
                                          1 / 720., 1 / 120., 1 / 24., 1 / 6., 1 / 2., 1.});
    }
  }
};

// exp(x) for x up to 88 (709 for double). Exactly 1 at 0; 0 where the result would be subnormal, so
// at -inf too; NaN for NaN.
template <class V>
HWY_INLINE V bounded_exp(V x) {
  using Real = hn::TFromV<V>;
  const ExpParts<Real> parts(x);
  const V result = hn::MulAdd(parts.rest, parts.slope, splat<Real>(1)) * parts.power;
  return hn::IfThenZeroElse(x < splat(ExpParts<Real>::kLowest), result);
}

// exp(x) - 1 for x <= 0, with a small relative error near 0.
template <class V>
HWY_INLINE V expm1_of_nonpositive(V x) {
  using Real = hn::TFromV<V>;
  const ExpParts<Real> parts(x);
  const V one = splat<Real>(1);
  const V result = hn::MulAdd(parts.rest * parts.slope, parts.power, parts.power - one);
  return hn::IfThenElse(x < splat(ExpParts<Real>::kLowest), hn::Neg(one), result);
}

template <class V>
HWY_INLINE V vector_tanh(V x) {
  using Real = hn::TFromV<V>;
  const V e = expm1_of_nonpositive(hn::Abs(x) * splat<Real>(-2));
  return hn::CopySign(e / (e + splat<Real>(2)), x);
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
