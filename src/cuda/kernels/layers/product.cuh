// A linear layer's product. A block takes one tile of the result through the whole summed axis, in
// steps that are the same for every shape of tile. So the shape changes no bit.
#pragma once

#include "cuda/kernels/layers/launch.h"
#include "cuda/kernels/tiles/fragment_store.cuh"
#include "cuda/kernels/tiles/mma.cuh"

namespace trueattn::cuda {

// One step's part of a factor in shared memory, with its lines as the tile's rows.
template <DType Type, int Kept, bool KeepsLines>
struct FactorTile {
  static constexpr int kDepth = kProductStepBytes / size_of(Type);
  static constexpr u32 kBytes = Kept * kProductStepBytes;
  using Tile = SharedTile<Type, KeepsLines ? Kept : kDepth, KeepsLines ? kDepth : Kept>;

  Tile tile;

  // Starts to copy from (kept, summed) on, in a factor of kept_end x summed_end.
  TRUEATTN_DEVICE void copy(const layers::Factor& factor, i64 kept, i64 kept_end, i64 summed,
                            i64 summed_end) const {
    const auto kept_count = static_cast<int>(lesser<i64>(kept_end - kept, Kept));
    const auto summed_count = static_cast<int>(lesser<i64>(summed_end - summed, kDepth));
    const int lines = KeepsLines ? kept_count : summed_count;
    const int elements = KeepsLines ? summed_count : kept_count;
    const i64 first = KeepsLines ? kept : summed;
    const auto* data = static_cast<const StoredOf<Type>*>(factor.data) +
                       (KeepsLines ? summed : kept) * factor.step;
    if (factor.axes.rank == 1) {
      tile.template copy<kProductThreads, false>(
          {data + first * factor.stride[0], factor.stride[0], factor.step, lines, elements});
    } else {
      tile.template copy_rows<kProductThreads, false>(
          [&](int line) { return line < lines ? data + factor.offset(first + line) : nullptr; },
          factor.step, elements);
    }
  }

  TRUEATTN_DEVICE MmaOperand<Tile, !KeepsLines> from(int first) const { return {tile, first}; }
};

// Adds the bias to a warp's sums, whose corner is at (first_row, first_column), and stores them.
template <DType Type, class F>
TRUEATTN_DEVICE void store_product(F& sums, const ProductLaunch& launch, i64 first_row,
                                   i64 first_column) {
  using Stored = StoredOf<Type>;
  const layers::ProductProblem& p = launch.problem;
  const auto columns = static_cast<int>(clamped<i64>(p.columns - first_column, 0, F::kColumns));
  const auto row_in = [&](const layers::Lines& lines, int r) -> Stored* {
    const i64 row = first_row + F::row(r);
    if (row >= p.rows || columns == 0) return nullptr;
    return static_cast<Stored*>(lines.data) + lines.offset(row, first_column);
  };
  if (p.has_bias) {
    repeat<F::kRowSlots>([&](int r) {
      const Stored* bias = row_in(p.bias, r);
      repeat<F::kColumnSlots>([&](int c) {
        if (bias == nullptr || F::column(c) >= columns) return;
        sums.at(r, c) += widen<Type>(ptx::load_global<Stored>(bias + F::column(c) * p.bias.step));
      });
    });
  }
  const auto result_row = [&](int r) { return row_in(p.result, r); };
  if (launch.stores_pieces) {
    store_fragment<Type, true>(sums, result_row, columns);
  } else {
    store_fragment<Type, false>(sums, result_row, columns, p.result.step);
  }
}

template <class Settings>
TRUEATTN_DEVICE void layer_product(const ProductLaunch& launch) {
  constexpr DType kType = Settings::kType;
  constexpr int kStages = Settings::kStages;
  using Left = FactorTile<kType, Settings::kRows, Settings::kLeftKeepsLines>;
  using Right = FactorTile<kType, Settings::kColumns, Settings::kRightKeepsLines>;
  using Grid =
      WarpGrid<RealOf<kType>, Settings::kRows, Settings::kColumns, kProductThreads / kWarpSize>;
  const layers::ProductProblem& p = launch.problem;
  const u32 block = ptx::block_index();
  const u32 column_block = block / launch.row_blocks;
  const i64 first_row = i64{block - column_block * launch.row_blocks} * Settings::kRows;
  const i64 first_column = i64{column_block} * Settings::kColumns;

  const auto left = [](int stage) {
    return Left{{ptx::shared_base() + stage * (Left::kBytes + Right::kBytes)}};
  };
  const auto right = [&](int stage) { return Right{{left(stage).tile.base + Left::kBytes}}; };
  typename Grid::Part sums;
  sums.clear();
  // The copies run this far ahead of the products. A stage is filled once its last reader is done.
  constexpr int kAhead = (kStages - 1) * Left::kDepth;
  int filled = 0;
#pragma unroll 1
  for (i64 summed = -kAhead; summed < p.depth; summed += Left::kDepth) {
    ptx::wait_for_copies<kStages - 2>();
    ptx::sync_block();
    if (summed + kAhead < p.depth) {
      left(filled).copy(p.left, first_row, p.rows, summed + kAhead, p.depth);
      right(filled).copy(p.right, first_column, p.columns, summed + kAhead, p.depth);
    }
    ptx::commit_copies();
    filled = (filled + 1) % kStages;
    if (summed < 0) continue;
    add_mma(sums, left(filled).from(Grid::first_row()), right(filled).from(Grid::first_column()));
  }
  store_product<kType>(sums, launch, first_row + Grid::first_row(),
                       first_column + Grid::first_column());
}

}  // namespace trueattn::cuda
