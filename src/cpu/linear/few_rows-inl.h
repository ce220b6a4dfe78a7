// Products of few rows, which are bound by memory: they read the right factor once, in place.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#undef TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#else
#define TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#endif

#include <array>

#include "cpu/linear/cells-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

template <class Real>
struct FewRowsTask {
  Matrix<Real> left;  // With its cells in order.
  Matrix<Real> sums;
  int rows;
  Span columns;
  i64 depth;
  int block_depth;
};

template <class Format, class Stored>
class FewRows {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using From = Cells<Format, Stored>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  // Adds the product to the task's sums.
  static HWY_NOINLINE void add(const FewRowsTask<Real>& task, FactorReader& right) {
    // Either way, each line is read from end to end.
    const int strip = right.keeps_lines() ? kWidth : task.columns.count;
    for (int first = 0; first < task.columns.count; first += strip) {
      const int end = lesser(first + strip, task.columns.count);
      for (i64 k = 0; k < task.depth; k += task.block_depth) {
        const Span depth = Span::of(k, task.block_depth, task.depth);
        for (int column = first; column < end;) {
          const auto part = right.read({task.columns.first + column, end - column}, depth, kWidth);
          const Block block{task.left.from(0, k / Format::kDepth), From::lines_of(part),
                            task.sums.from(0, column), depth.padded()};
          right.keeps_lines() ? add_along(block, task.rows)
                              : add_across(block, task.rows, part.kept);
          column += part.kept;
        }
      }
    }
  }

 private:
  struct Block {
    Matrix<Real> left;
    Matrix<const Stored> right;
    Matrix<Real> sums;
    int depth;
  };

  // With 16 registers, widening takes those of a third row.
  static constexpr int kMostRows = From::kRoundsAtOnce == 1 ? 3 : 2;

  static HWY_INLINE void add_along(Block block, int rows) {
    constexpr std::array kKernels = {add_rows_along<1>, add_rows_along<2>,
                                     add_rows_along<kMostRows>};
    while (rows > 0) {
      const int count = rows == 4 ? 2 : lesser(rows, kMostRows);
      kKernels[count - 1](block);
      block.left = block.left.from(count);
      block.sums = block.sums.from(count);
      rows -= count;
    }
  }

  // One vector of columns, each of which is a line. A vector of sums holds all chains of a few.
  template <int kRows>
  static HWY_NOINLINE void add_rows_along(const Block& block) {
    std::array<Blocks<Real>, kRows> sums{};
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kChains<Real>; ++i) sums[i % kRows][i / kRows] = splat<Real>(0);
    Matrix<Real> left = block.left;
    Matrix<const Stored> right = block.right;
    for (const Stored* end = right.data + block.depth; right.data < end;) {
      std::array<std::array<V, From::kRoundsAtOnce>, kRows> rounds{};
#pragma GCC unroll 6
      for (int i = 0; i < kRows * From::kRoundsAtOnce; ++i) {
        rounds[i % kRows][i / kRows] =
            hn::LoadDup128(Tag<Real>(), left[i % kRows] + i / kRows * kChains<Real>);
      }
#pragma GCC unroll 4
      for (int j = 0; j < kChains<Real>; ++j) {
        const auto loaded = From::along(right.from(j));
#pragma GCC unroll 6
        for (int i = 0; i < kRows * From::kRoundsAtOnce; ++i) {
          V& sum = sums[i % kRows][j];
          sum = Format::multiply_add(rounds[i % kRows][i / kRows], loaded[i / kRows], sum);
        }
      }
      left.data += From::kRoundsAtOnce * kChains<Real>;
      right.data += From::kRoundsAtOnce * From::kRound;
    }
#pragma GCC unroll 3
    for (int row = 0; row < kRows; ++row) {
      V total = load_as<Real>(block.sums[row]);
#pragma GCC unroll 4
      for (const V chain : transpose_blocks<Real>(sums[row])) total = total + chain;
      store_as<Real>(total, block.sums[row]);
    }
  }

  // Each line is a place of the summed axis, so a chain's sums wait in memory for its next lines.
  static HWY_NOINLINE void add_across(const Block block, int rows, int columns) {
    constexpr int kAtOnce = lesser(4, kDepthGrain / From::kRound);
    alignas(kCacheLine) std::array<Real, kFewRowsBytes / sizeof(Real)> memory;
    const Matrix<Real> partial{memory.data(), columns};
    for (int chain = 0; chain < kChains<Real>; ++chain) {
      partial.clear(rows);
      for (int k = chain * Format::kDepth; k < block.depth; k += kAtOnce * From::kRound) {
        const Matrix<Real> left = block.left.from(0, k / Format::kDepth);
        for (int column = 0; column < columns; column += kWidth) {
          std::array<V, kAtOnce> right{};
#pragma GCC unroll 4
          for (int i = 0; i < kAtOnce; ++i) {
            right[i] = From::across(block.right.from(k + i * From::kRound, column));
          }
          for (int row = 0; row < rows; ++row) {
            V sum = load_as<Real>(partial[row] + column);
#pragma GCC unroll 4
            for (int i = 0; i < kAtOnce; ++i) {
              sum = Format::multiply_add(splat(left[row][i * kChains<Real>]), right[i], sum);
            }
            store_as<Real>(sum, partial[row] + column);
          }
        }
      }
      for (int row = 0; row < rows; ++row) {
        add_scaled(partial[row], Real{1}, columns, block.sums[row]);
      }
    }
  }
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
