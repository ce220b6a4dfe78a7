// A warp's matrix instructions on 16-bit elements. All 32 lanes must reach the same instruction.
//
// Of an 8 x 8 matrix, a lane holds row lane / 4, columns lane % 4 * 2 (the low half of a register)
// and the next.
#pragma once

#include "cuda/kernels/device.cuh"

namespace trueattn::cuda::ptx {

// Lanes 8i to 8i + 7 give the addresses of the 16-byte rows of matrix i. N is 2 or 4.
template <bool Transposed = false, int N>
TRUEATTN_DEVICE void load_matrices(u32 (&m)[N], u32 row_address) {
  static_assert(N == 2 || N == 4);
  if constexpr (N == 2 && Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(row_address));
  } else if constexpr (N == 2) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(row_address));
  } else if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row_address));
  }
}

// The inverse of load_matrices. Needs sm_90 or later.
template <bool Transposed = false>
TRUEATTN_DEVICE void store_matrices(u32 row_address, const u32 (&m)[4]) {
  if constexpr (Transposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 :
                 : "r"(row_address), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  }
}

// c (16 x 8) += a (16 x 16) b (16 x 8).
//   a[r]: the 8 x 8 matrix at row r % 2 * 8, column r / 2 * 8.
//   b0, b1: the transposes of rows 0 to 7 and of rows 8 to 15.
//   c[r]: row lane / 4 + r / 2 * 8, column lane % 4 * 2 + r % 2.
template <DType Type>
TRUEATTN_DEVICE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  static_assert(Type == DType::kBFloat16 || Type == DType::kFloat16);
  if constexpr (Type == DType::kBFloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
}

}  // namespace trueattn::cuda::ptx
