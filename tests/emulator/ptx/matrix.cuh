// Stands in for cuda/kernels/ptx/matrix.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "instructions.h"

namespace trueattn::cuda::ptx {

template <bool Transposed = false, int N>
void load_matrices(u32 (&m)[N], u32 row_address) {
  static_assert(N == 2 || N == 4);
  emulator::load_matrices(m, N, Transposed, row_address);
}

template <bool Transposed = false>
void store_matrices(u32 row_address, const u32 (&m)[4]) {
  emulator::store_matrices(m, 4, Transposed, row_address);
}

template <DType Type>
void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(Type == DType::kBFloat16 || Type == DType::kFloat16);
  emulator::mma(Type, c, a, b0, b1);
}

}  // namespace trueattn::cuda::ptx
