// What device code needs whether NVRTC or the emulator compiles it.
#pragma once

#include "formulas/scalar.h"

#ifdef __CUDACC__
#define TRUEATTN_DEVICE __device__ __forceinline__
// For a lambda around a long score function: a call would serialise Hopper's products.
#define TRUEATTN_INLINED __attribute__((always_inline))
#else
#define TRUEATTN_INLINED
#define TRUEATTN_DEVICE inline
#endif

namespace trueattn::cuda {

constexpr int kWarpSize = 32;

// N values that one instruction loads or stores.
template <class T, int N>
struct alignas(sizeof(T) * N) Packed {
  T at[N];

  TRUEATTN_DEVICE T& operator[](int i) { return at[i]; }
  TRUEATTN_DEVICE const T& operator[](int i) const { return at[i]; }
};

// Declared only: names the parameter struct of a kernel's entry point.
template <class Parameters>
TRUEATTN_DEVICE Parameters parameters_of(void (*entry)(const Parameters&));

}  // namespace trueattn::cuda
