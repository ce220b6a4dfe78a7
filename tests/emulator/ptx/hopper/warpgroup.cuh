// The emulator's cuda/kernels/ptx/hopper/warpgroup.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "hopper/instructions.h"

namespace trueattn::cuda::ptx {

using emulator::commit_products;
using emulator::fence_products;

template <int Registers>
void shrink_registers() {
  emulator::set_registers(Registers, false);
}
template <int Registers>
void grow_registers() {
  emulator::set_registers(Registers, true);
}

inline void pin(float& /*x*/) {}
inline void pin(u32& /*x*/) {}

template <int Pending>
void wait_for_products() {
  emulator::wait_for_products(Pending);
}

template <DType Type, int N, bool TransposedB, bool Accumulate>
void start_product(float (*d)[4], u64 a, u64 b) {
  emulator::start_product({Type, N, TransposedB, Accumulate, d[0], nullptr, a, b});
}

template <DType Type, int N, bool TransposedB, bool Accumulate>
void start_product(float (*d)[4], const u32 (&a)[4], u64 b) {
  emulator::start_product({Type, N, TransposedB, Accumulate, d[0], a, 0, b});
}

}  // namespace trueattn::cuda::ptx
