// ldmatrix, stmatrix, movmatrix and mma.sync. cuda/kernels/ptx/matrix.cuh gives the layouts.
#include <immintrin.h>

#include <cstring>

#include "state.h"

namespace trueattn::emulator {
namespace {

// Lane l holds elements 2l and 2l + 1.
using Matrix = std::array<u16, 64>;

Matrix transposed(const Matrix& matrix) {
  Matrix result;
#pragma GCC unroll 64
  for (int i = 0; i < 64; ++i) result[i] = matrix[i % 8 * 8 + i / 8];
  return result;
}

struct Move {
  u32* registers;
  int count;
  bool transposed;
  u32 row_address;
};

using Lanes = std::span<void* const, kLanes>;

Move& move_of(Lanes lanes, int lane) { return *static_cast<Move*>(lanes[lane]); }

Matrix gather(Lanes lanes, int index) {
  Matrix matrix;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    std::memcpy(&matrix[2 * lane], &static_cast<Move*>(lanes[lane])->registers[index], 4);
  }
  return matrix;
}

void scatter(Lanes lanes, int index, const Matrix& matrix) {
  for (size_t lane = 0; lane < kLanes; ++lane) {
    std::memcpy(&static_cast<Move*>(lanes[lane])->registers[index], &matrix[2 * lane], 4);
  }
}

void run_load(Lanes lanes) {
  const Move& first = move_of(lanes, 0);
  for (int index = 0; index < first.count; ++index) {
    Matrix matrix;
    for (int lane = 8 * index, at = 0; at < 64; ++lane, at += 8) {
      const u32 address = move_of(lanes, lane).row_address;
      std::memcpy(&matrix[at], read_shared_for_warp(current->warp->lanes[lane], address, 16), 16);
    }
    scatter(lanes, index, first.transposed ? transposed(matrix) : matrix);
  }
}

void run_store(Lanes lanes) {
  const Move& first = move_of(lanes, 0);
  for (int index = 0; index < first.count; ++index) {
    const Matrix matrix =
        first.transposed ? transposed(gather(lanes, index)) : gather(lanes, index);
    for (int lane = 8 * index, at = 0; at < 64; ++lane, at += 8) {
      const u32 address = move_of(lanes, lane).row_address;
      std::memcpy(write_shared_for_lane(current->warp->lanes[lane], address, 16), &matrix[at], 16);
    }
  }
}

struct Product {
  DType type;
  float* c;
  const u32* a;
  std::array<u32, 2> b;
};

// The low and the high halves of eight registers.
struct Halves {
  __m256 low, high;
};

Halves widen(DType type, const std::array<u32, 8>& pairs) {
  const auto bits = bits_as<__m256i>(pairs);
  const __m256i high = _mm256_srli_epi32(bits, 16);
  if (type == DType::kBFloat16) {
    return {_mm256_castsi256_ps(_mm256_slli_epi32(bits, 16)),
            _mm256_castsi256_ps(_mm256_slli_epi32(high, 16))};
  }
  const __m256i low = _mm256_and_si256(bits, _mm256_set1_epi32(0xffff));
  const __m256i sorted = _mm256_permute4x64_epi64(_mm256_packus_epi32(low, high), 0xd8);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(sorted)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(sorted, 1))};
}

void run_mma(Lanes lanes) {
  // Along k, a register holds a pair: a is [row][pair], b is [pair][column].
  std::array<std::array<u32, 8>, 16> a;
  std::array<std::array<u32, 8>, 8> b;
  std::array<std::array<float, 8>, 16> c;
  for (size_t lane = 0; lane < kLanes; ++lane) {
    const Product& mine = *static_cast<Product*>(lanes[lane]);
    const size_t group = lane / 4;
    const size_t pair = lane % 4;
    for (size_t half = 0; half < 2; ++half) {
      a[group][pair + 4 * half] = mine.a[2 * half];
      a[group + 8][pair + 4 * half] = mine.a[2 * half + 1];
      b[pair + 4 * half][group] = mine.b[half];
      std::memcpy(&c[group + 8 * half][2 * pair], mine.c + 2 * half, 8);
    }
  }
  const DType type = static_cast<Product*>(lanes[0])->type;
  std::array<Halves, 8> b_rows;
  for (int pair = 0; pair < 8; ++pair) b_rows[pair] = widen(type, b[pair]);
  for (int row = 0; row < 16; ++row) {
    const auto a_row = bits_as<std::array<float, 16>>(widen(type, a[row]));
    // The tensor core adds the products before it adds them to c.
    __m256 even = _mm256_setzero_ps();
    __m256 odd = even;
#pragma GCC unroll 8
    for (int pair = 0; pair < 8; ++pair) {
      even = _mm256_fmadd_ps(_mm256_set1_ps(a_row[pair]), b_rows[pair].low, even);
      odd = _mm256_fmadd_ps(_mm256_set1_ps(a_row[8 + pair]), b_rows[pair].high, odd);
    }
    _mm256_storeu_ps(c[row].data(), _mm256_loadu_ps(c[row].data()) + (even + odd));
  }
  for (size_t lane = 0; lane < kLanes; ++lane) {
    float* mine = static_cast<Product*>(lanes[lane])->c;
    std::memcpy(mine, &c[lane / 4][lane % 4 * 2], 8);
    std::memcpy(mine + 2, &c[lane / 4 + 8][lane % 4 * 2], 8);
  }
}

}  // namespace

void load_matrices(u32* registers, int count, bool transposed, u32 row_address) {
  Move move{registers, count, transposed, row_address};
  across_warp("ldmatrix", run_load, &move);
}

void store_matrices(const u32* registers, int count, bool transposed, u32 row_address) {
  if (architecture() < 90) fault("stmatrix needs sm_90, and this is sm_", architecture());
  Move move{const_cast<u32*>(registers), count, transposed, row_address};
  across_warp("stmatrix", run_store, &move);
}

void mma(DType type, float* c, const u32* a, u32 b0, u32 b1) {
  Product product{type, c, a, {b0, b1}};
  across_warp("mma", run_mma, &product);
}

}  // namespace trueattn::emulator
