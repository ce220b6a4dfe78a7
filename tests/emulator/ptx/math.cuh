// Stands in for cuda/kernels/ptx/math.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "instructions.h"

namespace trueattn::cuda::ptx {

template <DType Type>
u32 pack(float low, float high) {
  return emulator::pack(Type, low, high);
}

template <DType Type>
float unpack_low(u32 pair) {
  return emulator::unpack(Type, static_cast<u16>(pair));
}

template <DType Type>
float unpack_high(u32 pair) {
  return unpack_low<Type>(pair >> 16);
}

using emulator::fast_exp2;

inline float fast_reciprocal(float x) {
  return emulator::flush_subnormal(1 / emulator::flush_subnormal(x));
}

#define TRUEATTN_MATH(name, builtin)           \
  template <class... Rest>                     \
  float name(float x, Rest... rest) {          \
    return __builtin_##builtin##f(x, rest...); \
  }                                            \
  template <class... Rest>                     \
  double name(double x, Rest... rest) {        \
    return __builtin_##builtin(x, rest...);    \
  }
#include "cuda/kernels/math_functions.inl"
#undef TRUEATTN_MATH

inline int count_ones(u32 x) { return __builtin_popcount(x); }

}  // namespace trueattn::cuda::ptx
