// The emulator's cuda/kernels/ptx/hopper/warpgroup.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "hopper/instructions.h"

namespace trueattn::cuda::ptx {

using emulator::wgmma_commit;
using emulator::wgmma_fence;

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
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

template <DType Type, int N, bool TransposedB, bool Accumulate>
void wgmma(float (*d)[4], u64 a, u64 b) {
  emulator::wgmma({Type, N, TransposedB, Accumulate, d[0], nullptr, a, b});
}

template <DType Type, int N, bool TransposedB, bool Accumulate>
void wgmma(float (*d)[4], const u32 (&a)[4], u64 b) {
  emulator::wgmma({Type, N, TransposedB, Accumulate, d[0], a, 0, b});
}

}  // namespace trueattn::cuda::ptx
