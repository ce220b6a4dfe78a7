// What the layers' formulas ask of a value type, for a SIMD vector.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LAYERS_LANES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LAYERS_LANES_INL_H_
#undef TRUEATTN_CPU_LAYERS_LANES_INL_H_
#else
#define TRUEATTN_CPU_LAYERS_LANES_INL_H_
#endif

#include <hwy/contrib/math/math-inl.h>

#include <limits>
#include <type_traits>

#include "cpu/simd-inl.h"

#undef TRUEATTN_BODY
#define TRUEATTN_BODY HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;
namespace simd = cpu::HWY_NAMESPACE;
using simd::kLanes;
using simd::Tag;

template <class Real>
using Mask = hn::Mask<Tag<Real>>;

// A vector that is made from a number as a float is, so that one formula serves both.
template <class RealType>
struct Lanes {
  using Real = RealType;

  Lanes() = default;
  HWY_INLINE Lanes(simd::Vec<Real> vector) : raw(vector) {}
  template <class Number>
  requires std::is_arithmetic_v<Number> HWY_INLINE explicit Lanes(Number x)
      : raw(simd::splat(static_cast<Real>(x))) {}

  HWY_INLINE Lanes operator-() const { return hn::Neg(raw); }
  HWY_INLINE Lanes operator+(Lanes other) const { return hn::Add(raw, other.raw); }
  HWY_INLINE Lanes operator-(Lanes other) const { return hn::Sub(raw, other.raw); }
  HWY_INLINE Lanes operator*(Lanes other) const { return hn::Mul(raw, other.raw); }
  HWY_INLINE Lanes operator/(Lanes other) const { return hn::Div(raw, other.raw); }
  HWY_INLINE Mask<Real> operator<(Lanes other) const { return hn::Lt(raw, other.raw); }
  HWY_INLINE Mask<Real> operator>(Lanes other) const { return hn::Gt(raw, other.raw); }
  HWY_INLINE Mask<Real> operator<=(Lanes other) const { return hn::Le(raw, other.raw); }
  HWY_INLINE Mask<Real> operator==(Lanes other) const { return hn::Eq(raw, other.raw); }

  simd::Vec<Real> raw;
};

template <class V>
HWY_INLINE V select(Mask<typename V::Real> condition, V yes, V no) {
  return hn::IfThenElse(condition, yes.raw, no.raw);
}
template <class V>
HWY_INLINE V zero_if(Mask<typename V::Real> condition, V otherwise) {
  return hn::IfThenZeroElse(condition, otherwise.raw);
}
template <class V>
HWY_INLINE V zero_unless(Mask<typename V::Real> condition, V value) {
  return hn::IfThenElseZero(condition, value.raw);
}
template <class M>
HWY_INLINE M either(M a, M b) {
  return hn::Or(a, b);
}

template <class V>
HWY_INLINE V not_a_number() {
  return V(std::numeric_limits<float>::quiet_NaN());
}
template <class V>
HWY_INLINE V minus_infinity() {
  return V(-simd::kInfinity<float>);
}
template <class V>
HWY_INLINE auto is_nan(V x) {
  return hn::IsNaN(x.raw);
}

template <class V>
HWY_INLINE V mul_add(V a, V b, V c) {
  return hn::MulAdd(a.raw, b.raw, c.raw);
}
template <class V>
HWY_INLINE V larger(V a, V b) {
  return hn::Max(a.raw, b.raw);
}
template <class V>
HWY_INLINE V abs(V x) {
  return hn::Abs(x.raw);
}
template <class V>
HWY_INLINE V copy_sign(V magnitude, V sign) {
  return hn::CopySign(magnitude.raw, sign.raw);
}
template <class V>
HWY_INLINE V square_root(V x) {
  return hn::Sqrt(x.raw);
}
template <class V>
HWY_INLINE V reciprocal(V x) {
  return V(1) / x;
}
template <class V>
HWY_INLINE V log_1_plus(V x) {
  return select(is_nan(x), x, V(hn::Log1p(Tag<typename V::Real>(), x.raw)));
}

// Unlike attention's, this goes on into the subnormal numbers, which bfloat16 can hold: the power
// of two is raised by 2^64 and the result lowered again.
template <class V>
HWY_INLINE V exp_nonpositive(V x) {
  using Real = typename V::Real;
  constexpr bool kSingle = sizeof(Real) == 4;
  const hn::RebindToSigned<Tag<Real>> integers;
  const simd::ExpParts<Real> parts(x.raw);
  const auto lift = hn::Set(integers, hwy::MakeSigned<Real>{64} << hwy::MantissaBits<Real>());
  const V power = hn::BitCast(Tag<Real>(), hn::BitCast(integers, parts.power) + lift);
  const V lifted = mul_add<V>(parts.rest, parts.slope, V(1)) * power;
  return zero_if(x < V(kSingle ? -104 : -746), lifted) * V(0x1p-64);
}
template <class V>
HWY_INLINE V expm1_nonpositive(V x) {
  return simd::expm1_of_nonpositive(x.raw);
}

template <class V>
HWY_INLINE V index_bits(int index) {
  const Tag<typename V::Real> reals;
  return hn::BitCast(reals, hn::Set(hn::RebindToSigned<decltype(reals)>(), index));
}
template <class V>
HWY_INLINE auto same_bits(V a, V b) {
  const Tag<typename V::Real> reals;
  const hn::RebindToSigned<decltype(reals)> integers;
  return hn::RebindMask(reals, hn::BitCast(integers, a.raw) == hn::BitCast(integers, b.raw));
}

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
