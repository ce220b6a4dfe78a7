// What the layers' formulas ask of a value type, for one thread's float or double.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "formulas/layers/windows.h"

#define TRUEATTN_BODY

namespace trueattn::layers::gpu {

namespace ptx = cuda::ptx;
using ptx::abs;
using ptx::copy_sign;

template <DType Type>
struct RealOf {
  using type = float;
};
template <>
struct RealOf<DType::kFloat64> {
  using type = double;
};

template <class V>
TRUEATTN_DEVICE V select(bool condition, V yes, V no) {
  return condition ? yes : no;
}
template <class V>
TRUEATTN_DEVICE V zero_if(bool condition, V otherwise) {
  return condition ? V(0) : otherwise;
}
template <class V>
TRUEATTN_DEVICE V zero_unless(bool condition, V value) {
  return condition ? value : V(0);
}
TRUEATTN_DEVICE bool either(bool a, bool b) { return a || b; }

template <class V>
TRUEATTN_DEVICE V not_a_number() {
  return bits_as<float>(0x7fc00000U);
}
template <class V>
TRUEATTN_DEVICE V minus_infinity() {
  return bits_as<float>(0xff800000U);
}
template <class V>
TRUEATTN_DEVICE V lowest() {
  return sizeof(V) == 4 ? V(-0x1.fffffep127) : V(bits_as<double>(0xffefffffffffffffULL));
}
template <class V>
TRUEATTN_DEVICE bool is_nan(V x) {
  return x != x;
}

template <class V>
TRUEATTN_DEVICE V mul_add(V a, V b, V c) {
  return ptx::fma(a, b, c);
}
template <class V>
TRUEATTN_DEVICE V larger(V a, V b) {
  return ptx::max(a, b);
}
template <class V>
TRUEATTN_DEVICE V square_root(V x) {
  return ptx::sqrt(x);
}
template <class V>
TRUEATTN_DEVICE V log_1_plus(V x) {
  return ptx::log1p(x);
}

// The library's, since the bare instruction flushes the subnormal results that bfloat16 can hold.
template <class V>
TRUEATTN_DEVICE V exp_nonpositive(V x) {
  return ptx::exp(x);
}
template <class V>
TRUEATTN_DEVICE V expm1_nonpositive(V x) {
  return ptx::expm1(x);
}

// Of a number that is at least 1.
TRUEATTN_DEVICE float reciprocal(float x) { return ptx::fast_reciprocal(x); }
TRUEATTN_DEVICE double reciprocal(double x) { return 1 / x; }

template <class V>
TRUEATTN_DEVICE V index_bits(int index) {
  if constexpr (sizeof(V) == 4) {
    return bits_as<V>(index);
  } else {
    return bits_as<V>(i64{index});
  }
}
TRUEATTN_DEVICE int index_in(float bits) { return bits_as<int>(bits); }
TRUEATTN_DEVICE int index_in(double bits) { return static_cast<int>(bits_as<i64>(bits)); }

template <class V>
TRUEATTN_DEVICE bool same_bits(V a, V b) {
  return index_in(a) == index_in(b);
}

template <DType Type, class V>
TRUEATTN_DEVICE V load_element(const void* data, i64 offset) {
  const char* address = static_cast<const char*>(data) + offset * size_of(Type);
  if constexpr (size_of(Type) == 2) {
    return ptx::unpack_low<Type>(ptx::load_global<u16>(address));
  } else {
    return ptx::load_global<V>(address);
  }
}

template <DType Type, class V>
TRUEATTN_DEVICE void store_element(void* data, i64 offset, V value) {
  char* address = static_cast<char*>(data) + offset * size_of(Type);
  if constexpr (size_of(Type) == 2) {
    ptx::store_global(address, static_cast<u16>(ptx::pack<Type>(value, 0)));
  } else {
    ptx::store_global(address, value);
  }
}

}  // namespace trueattn::layers::gpu
