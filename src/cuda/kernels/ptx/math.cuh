// Conversions and arithmetic. Kernels are compiled with --fmad=false, so that an expression rounds
// alike in every variant: only `fma` fuses.
#pragma once

#include "cuda/kernels/device.cuh"

namespace trueattn::cuda::ptx {

// Rounds two floats to bfloat16 or float16, ties to even.
template <DType Type>
TRUEATTN_DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (Type == DType::kBFloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <DType Type>
TRUEATTN_DEVICE float unpack_low(u32 pair) {
  if constexpr (Type == DType::kBFloat16) {
    return __uint_as_float(pair << 16);
  } else {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<u16>(pair)));
    return x;
  }
}

template <DType Type>
TRUEATTN_DEVICE float unpack_high(u32 pair) {
  if constexpr (Type == DType::kBFloat16) {
    return __uint_as_float(pair & 0xffff0000U);
  } else {
    return unpack_low<Type>(pair >> 16);
  }
}

// One instruction each. Subnormal operands and results become zero. The error is 2 units in the
// last place for exp2, and 1 for the reciprocal.
TRUEATTN_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
TRUEATTN_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The math library's functions, for float and double. A NaN operand loses in `max` and `min`.
#define TRUEATTN_MATH(name, builtin)                    \
  template <class... Rest>                              \
  TRUEATTN_DEVICE float name(float x, Rest... rest) {   \
    return ::builtin##f(x, rest...);                    \
  }                                                     \
  template <class... Rest>                              \
  TRUEATTN_DEVICE double name(double x, Rest... rest) { \
    return ::builtin(x, rest...);                       \
  }
#include "cuda/kernels/math_functions.inl"
#undef TRUEATTN_MATH

TRUEATTN_DEVICE int count_ones(u32 x) { return __popc(x); }

}  // namespace trueattn::cuda::ptx
