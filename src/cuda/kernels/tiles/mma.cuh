// A warp's matrix products: mma.sync for the 16-bit types, multiply-adds for the wider ones. Every
// element is summed in the order of the shared axis, so tile shapes do not change its bits.
#pragma once

#include "cuda/kernels/attention/work.h"
#include "cuda/kernels/tiles/shared_tile.cuh"

namespace trueattn::cuda {

// An operand in shared memory, from `first` on along the axis that the result keeps. That axis is
// the tile's rows, or if KeepsColumns its columns; the product sums over the other.
template <class TileType, bool KeepsColumns>
struct MmaOperand {
  using Tile = TileType;
  using Real = RealOf<Tile::kType>;
  static constexpr int kDepth = KeepsColumns ? Tile::kRows : Tile::kColumns;

  Tile tile;
  int first;

  // 16 x 16 elements. The four matrices go along the kept axis first for the left operand of mma,
  // and along the summed axis first for the right one.
  template <bool Left>
  TRUEATTN_DEVICE void load_matrices(u32 (&matrices)[4], int kept, int summed) const {
    const int lane = ptx::lane_index();
    constexpr bool kDownFirst = Left != KeepsColumns;
    const int lane_row = kDownFirst ? lane % 16 : lane % 8 + lane / 16 * 8;
    const int lane_column = kDownFirst ? lane / 16 * 8 : lane / 8 % 2 * 8;
    ptx::load_matrices<KeepsColumns>(
        matrices, KeepsColumns ? tile.address(summed, first + kept, lane_row, lane_column)
                               : tile.address(first + kept, summed, lane_row, lane_column));
  }

  // A piece's worth of the summed axis, for each of N neighbours along the kept one.
  template <int N>
  TRUEATTN_DEVICE void load_pieces(Piece<Tile::kType> (&pieces)[N], int kept, int lane_kept,
                                   int summed) const {
    if constexpr (KeepsColumns) {
      repeat<Tile::kPiece>([&](int k) {
        const auto across =
            ptx::load_shared<Packed<Real, N>>(tile.address(0, first + kept, summed + k, lane_kept));
        repeat<N>([&](int i) { pieces[i][k] = across[i]; });
      });
    } else {
      repeat<N>([&](int i) {
        pieces[i] = ptx::load_shared<Piece<Tile::kType>>(
            tile.address(first + kept, summed, lane_kept + i, 0));
      });
    }
  }
};

template <class Tile>
TRUEATTN_DEVICE MmaOperand<Tile, false> rows_of(Tile tile, int first = 0) {
  return {tile, first};
}

template <class Tile>
TRUEATTN_DEVICE MmaOperand<Tile, true> columns_of(Tile tile, int first = 0) {
  return {tile, first};
}

// 16 places of the summed axis.
template <class F, class Right>
TRUEATTN_DEVICE void add_matrix_step(F& sum, const u32 (&left)[F::kRows / 16][4], Right right,
                                     int summed) {
  constexpr DType kType = Right::Tile::kType;
  repeat<F::kColumns / 16>([&](int n) {
    u32 matrices[4];
    right.template load_matrices<false>(matrices, n * 16, summed);
    repeat<F::kRows / 16>([&](int m) {
      ptx::mma<kType>(sum.tile[m][2 * n], left[m], matrices[0], matrices[1]);
      ptx::mma<kType>(sum.tile[m][2 * n + 1], left[m], matrices[2], matrices[3]);
    });
  });
}

// One piece of the summed axis.
template <class F, class Right>
TRUEATTN_DEVICE void add_scalar_step(F& sum,
                                     const Piece<Right::Tile::kType> (&left)[F::kRowSlots][1],
                                     Right right, int summed) {
  repeat<F::kColumns / 8>([&](int n) {
    Piece<Right::Tile::kType> pieces[2];
    right.load_pieces(pieces, n * 8, F::lane_column(), summed);
    repeat<Right::Tile::kPiece>([&](int k) {
      repeat<F::kRowSlots>([&](int r) {
        repeat<2>([&](int i) {
          sum.at(r, 2 * n + i) = ptx::fma(left[r][0][k], pieces[i][k], sum.at(r, 2 * n + i));
        });
      });
    });
  });
}

// sum(i, j) += the dot product of left's line i and right's line j.
template <class F, class Left, class Right>
TRUEATTN_DEVICE void add_mma(F& sum, Left left, Right right) {
  using Tile = typename Right::Tile;
  static_assert(Left::kDepth == Right::kDepth);
  if constexpr (Tile::kElementBytes == 2) {
    repeat<Right::kDepth / 16>([&](int k) {
      u32 matrices[F::kRows / 16][4];
      repeat<F::kRows / 16>(
          [&](int m) { left.template load_matrices<true>(matrices[m], m * 16, k * 16); });
      add_matrix_step(sum, matrices, right, k * 16);
    });
  } else {
#pragma unroll 1
    for (int summed = 0; summed < Right::kDepth; summed += Tile::kPiece) {
      Piece<Tile::kType> pieces[F::kRowSlots][1];
      repeat<F::kRowSlots>(
          [&](int r) { left.load_pieces(pieces[r], F::row_step(r), F::lane_row(), summed); });
      add_scalar_step(sum, pieces, right, summed);
    }
  }
}

// The same with the left operand in registers.
template <class F, class Real, int Depth, class Right>
TRUEATTN_DEVICE void add_mma(F& sum, const Fragment<Real, F::kRows, Depth>& left, Right right) {
  using Tile = typename Right::Tile;
  static_assert(Depth == Right::kDepth);
  if constexpr (Tile::kElementBytes == 2) {
    repeat<Depth / 16>([&](int k) {
      u32 matrices[F::kRows / 16][4];
      repeat<F::kRowSlots>([&](int r) {
        matrices[r / 2][r % 2] = left.template packed<Tile::kType>(r, 2 * k);
        matrices[r / 2][r % 2 + 2] = left.template packed<Tile::kType>(r, 2 * k + 1);
      });
      add_matrix_step(sum, matrices, right, k * 16);
    });
  } else {
    const int first_lane = ptx::lane_index() / 4 * 4;
    repeat<Depth / 8>([&](int n) {
#pragma unroll 1
      for (int column = 0; column < 8; column += Tile::kPiece) {
        Piece<Tile::kType> pieces[F::kRowSlots][1];
        repeat<F::kRowSlots>([&](int r) {
          repeat<Tile::kPiece>([&](int k) {
            pieces[r][0][k] =
                ptx::shuffle(left.at(r, 2 * n + k % 2), first_lane + (column + k) / 2);
          });
        });
        add_scalar_step(sum, pieces, right, n * 8 + column);
      }
    });
  }
}

// A Rows x Columns result shared out among a block's warps.
template <class Real, int Rows, int Columns, int Warps>
struct WarpGrid {
  static constexpr int kDown = warps_down(Rows, Columns, Warps);
  using Part = Fragment<Real, Rows / kDown, Columns / (Warps / kDown)>;

  TRUEATTN_DEVICE static int first_row() { return ptx::warp_index() % kDown * Part::kRows; }
  TRUEATTN_DEVICE static int first_column() {
    return kDown == Warps ? 0 : ptx::warp_index() / kDown * Part::kColumns;
  }
};

}  // namespace trueattn::cuda
