// Instructions of sm_90a that four warps run together. All 128 threads must reach each of them.
#pragma once

#include "cuda/kernels/device.cuh"

namespace trueattn::cuda::ptx {

// A warpgroup gives registers back to its block, or waits until it can take them.
template <int Registers>
TRUEATTN_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}
template <int Registers>
TRUEATTN_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

// Keeps the compiler from moving arithmetic on a register across a fence or a wait.
TRUEATTN_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
TRUEATTN_DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// Goes between any other use of a register and an MMA that reads or writes it.
TRUEATTN_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the MMAs since the last one.
TRUEATTN_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all groups but the latest Pending.
template <int Pending>
TRUEATTN_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The instruction names each accumulator, and its other operands are numbered after them.
#define TRUEATTN_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define TRUEATTN_NAMES_32 \
  TRUEATTN_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define TRUEATTN_NAMES_64                                            \
  TRUEATTN_NAMES_32                                                  \
  ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
  ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define TRUEATTN_SUMS_4(j) "+f"(d[j][0]), "+f"(d[j][1]), "+f"(d[j][2]), "+f"(d[j][3])
#define TRUEATTN_SUMS_16(j) \
  TRUEATTN_SUMS_4(j), TRUEATTN_SUMS_4(j + 1), TRUEATTN_SUMS_4(j + 2), TRUEATTN_SUMS_4(j + 3)
#define TRUEATTN_SUMS_32(j) TRUEATTN_SUMS_16(j), TRUEATTN_SUMS_16(j + 4)
#define TRUEATTN_SUMS_64(j) TRUEATTN_SUMS_32(j), TRUEATTN_SUMS_32(j + 8)

#define TRUEATTN_TYPED_WGMMA(shape, type, count, operands, ...)                         \
  asm volatile("wgmma.mma_async.sync.aligned." shape ".f32." type "." type              \
               " {" TRUEATTN_NAMES_##count "}, " operands ";"                           \
               : TRUEATTN_SUMS_##count(0)                                               \
               : __VA_ARGS__, "l"(b), "n"(Accumulate ? 1 : 0), "n"(TransposedB ? 1 : 0) \
               : "memory")
#define TRUEATTN_WGMMA(n, count, operands, ...)                                  \
  if constexpr (N == n && Type == DType::kBFloat16) {                            \
    TRUEATTN_TYPED_WGMMA("m64n" #n "k16", "bf16", count, operands, __VA_ARGS__); \
  } else if constexpr (N == n) {                                                 \
    TRUEATTN_TYPED_WGMMA("m64n" #n "k16", "f16", count, operands, __VA_ARGS__);  \
  }

// Starts d (64 x N) = a (64 x 16) b (16 x N), plus d if Accumulate. Each warp holds 16 rows of d,
// as N / 8 accumulators of `mma`. `a` and `b` are descriptors of shared memory. The 16 elements
// that are summed over are contiguous in a, and in b unless it is transposed.
template <DType Type, int N, bool TransposedB, bool Accumulate>
TRUEATTN_DEVICE void wgmma(float (*d)[4], u64 a, u64 b) {
  static_assert(N == 32 || N == 64 || N == 128);
  TRUEATTN_WGMMA(32, 16, "%16, %17, %18, 1, 1, 0, %19", "l"(a))
  TRUEATTN_WGMMA(64, 32, "%32, %33, %34, 1, 1, 0, %35", "l"(a))
  TRUEATTN_WGMMA(128, 64, "%64, %65, %66, 1, 1, 0, %67", "l"(a))
}

// The same with each warp's rows of a in registers, as for `mma`. They are read until the wait.
template <DType Type, int N, bool TransposedB, bool Accumulate>
TRUEATTN_DEVICE void wgmma(float (*d)[4], const u32 (&a)[4], u64 b) {
  static_assert(N == 32 || N == 64 || N == 128);
#define TRUEATTN_A "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])
  TRUEATTN_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", TRUEATTN_A)
  TRUEATTN_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", TRUEATTN_A)
  TRUEATTN_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", TRUEATTN_A)
#undef TRUEATTN_A
}

#undef TRUEATTN_WGMMA
#undef TRUEATTN_TYPED_WGMMA
#undef TRUEATTN_SUMS_64
#undef TRUEATTN_SUMS_32
#undef TRUEATTN_SUMS_16
#undef TRUEATTN_SUMS_4
#undef TRUEATTN_NAMES_64
#undef TRUEATTN_NAMES_32
#undef TRUEATTN_NAMES_16

}  // namespace trueattn::cuda::ptx
