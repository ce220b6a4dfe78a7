// Tiles in shared memory as TMA lays them out, and a warpgroup's MMAs on them.
#pragma once

#include "cuda/kernels/attention/hopper/layout.h"
#include "cuda/kernels/attention/hopper/parameters.h"
#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/ptx/hopper/bulk.cuh"
#include "cuda/kernels/ptx/hopper/warpgroup.cuh"

namespace trueattn::cuda::hopper {

// Panels side by side, each holding up to 128 bytes of every row, swizzled. `base` lies on a
// multiple of 1024 bytes.
template <int Rows, int Columns, int ElementBytes = 2>
struct PanelTile {
  static constexpr int kRows = Rows;
  static constexpr int kColumns = Columns;
  static constexpr int kPanelColumns = panel_columns(Columns, ElementBytes);
  static constexpr int kPanels = Columns / kPanelColumns;
  static constexpr int kRowBytes = kPanelColumns * ElementBytes;
  static constexpr int kPanelBytes = tile_bytes(Rows, Columns, ElementBytes) / kPanels;
  static constexpr int kLoadedBytes = Rows * Columns * ElementBytes;

  u32 base;

  TRUEATTN_DEVICE u32 address(u32 row, u32 column) const {
    const u32 within = row * kRowBytes + column % kPanelColumns * ElementBytes;
    const u32 swizzle = (within >> 7 & (kRowBytes / 16 - 1)) << 4;
    return base + column / kPanelColumns * kPanelBytes + (within ^ swizzle);
  }

  // An element's address, moved by a multiple of 8 rows and by columns that share no bit with its
  // own. For constants this costs one instruction at most.
  TRUEATTN_DEVICE static u32 moved(u32 address, int rows, int columns) {
    return (address ^ (columns % kPanelColumns * ElementBytes)) +
           columns / kPanelColumns * kPanelBytes + rows * kRowBytes;
  }

  // One thread calls this.
  TRUEATTN_DEVICE void load(const TensorMap& map, Plane plane, int row, int column,
                            u32 barrier) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(base + panel * kPanelBytes, map, column + panel * kPanelColumns,
                    plane.first_row + row, plane.head, plane.entry, barrier);
    }
  }

  // One warp calls this.
  TRUEATTN_DEVICE void clear_from(int row) const {
#pragma unroll 1
    for (int at = row * kRowBytes + ptx::lane_index() * 16; at < Rows * kRowBytes; at += 512) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ptx::store_shared(base + panel * kPanelBytes + at, Packed<u32, 4>{});
      }
    }
  }
};

// One side of an MMA: a tile's part from some row and column on. An MMA sums over the
// tile's columns, or over its rows if it is Transposed.
template <class Tile, bool Transposed>
class SharedOperand {
 public:
  // `row` is a multiple of 8, and `column` of 16.
  TRUEATTN_DEVICE SharedOperand(Tile tile, int row, int column)
      : start_((tile.base & 0x3ffff) / 16 + offset(row, column) / 16) {}

  // Of the 16 summed elements from `depth` on, and the others from `outer` on.
  TRUEATTN_DEVICE u64 descriptor(int depth, int outer) const {
    constexpr u32 kLeading = Transposed ? Tile::kPanelBytes >> 4 : 1;
    constexpr u32 kStride = 8 * Tile::kRowBytes >> 4;
    constexpr u32 kMode = Tile::kRowBytes == 128 ? 1 : 2;
    static_assert(Tile::kRowBytes == 128 || Tile::kRowBytes == 64);
    const u32 bytes = Transposed ? offset(depth, outer) : offset(outer, depth);
    return u64{kStride | kMode << 30} << 32 | (start_ + (bytes >> 4) + (kLeading << 16));
  }

 private:
  TRUEATTN_DEVICE static u32 offset(u32 row, u32 column) {
    return column / Tile::kPanelColumns * Tile::kPanelBytes + row * Tile::kRowBytes +
           column % Tile::kPanelColumns * 2;
  }

  u32 start_;
};

template <class Tile>
TRUEATTN_DEVICE SharedOperand<Tile, false> over_columns(Tile tile, int first_row = 0) {
  return {tile, first_row, 0};
}

template <class Tile>
TRUEATTN_DEVICE SharedOperand<Tile, true> over_rows(Tile tile, int first_column = 0) {
  return {tile, 0, first_column};
}

template <class T, int N, class... Rest>
TRUEATTN_DEVICE void pin(T (&registers)[N][4], Rest&... rest) {
#pragma unroll
  for (int i = 0; i < N * 4; ++i) ptx::pin(registers[i / 4][i % 4]);
  (pin(rest), ...);
}

// Starts sums = a b over Depth elements, as one group.
template <DType Type, int Depth, int Blocks, class A, class B, bool TransposedB>
TRUEATTN_DEVICE void start_wgmma(float (&sums)[Blocks][4], SharedOperand<A, false> a,
                                 SharedOperand<B, TransposedB> b) {
  constexpr int kN = Blocks * 8;
  ptx::wgmma_fence();
  ptx::wgmma<Type, kN, TransposedB, false>(sums, a.descriptor(0, 0), b.descriptor(0, 0));
#pragma unroll
  for (int k = 16; k < Depth; k += 16) {
    ptx::wgmma<Type, kN, TransposedB, true>(sums, a.descriptor(k, 0), b.descriptor(k, 0));
  }
  ptx::wgmma_commit();
}

// Starts sums += a b, as one group.
template <DType Type, int Blocks, int Steps, class B>
TRUEATTN_DEVICE void start_adding_wgmma(float (&sums)[Blocks][4], u32 (&a)[Steps][4],
                                        SharedOperand<B, true> b) {
  constexpr int kColumns = Blocks * 8;
  constexpr int kFirst = lesser(kColumns, 128);
  pin(sums, a);
  ptx::wgmma_fence();
#pragma unroll
  for (int step = 0; step < Steps; ++step) {
    ptx::wgmma<Type, kFirst, true, true>(sums, a[step], b.descriptor(step * 16, 0));
    if constexpr (kColumns > kFirst) {
      ptx::wgmma<Type, kColumns - kFirst, true, true>(sums + kFirst / 8, a[step],
                                                      b.descriptor(step * 16, kFirst));
    }
  }
  ptx::wgmma_commit();
}

// Waits for all groups but the latest Pending, after which these registers may be used.
template <int Pending, class... Registers>
TRUEATTN_DEVICE void finish_wgmma(Registers&... registers) {
  ptx::wgmma_wait<Pending>();
  pin(registers...);
}

}  // namespace trueattn::cuda::hopper
