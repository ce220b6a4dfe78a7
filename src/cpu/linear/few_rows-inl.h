// Products of few rows, which are bound by memory: they read the right factor once, in place.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#undef TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#else
#define TRUEATTN_CPU_LINEAR_FEW_ROWS_INL_H_
#endif

#include <array>

#include "cpu/linear/factors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Adds left times right to the sums. `left` has its cells along its rows, and `right` is dense.
template <class Format, class Stored>
struct FewRows {
  using Real = typename Format::Real;
  using Reader = CellReader<Format, Stored>;
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;
  // `columns` and `depth` are multiples of these.
  static constexpr int kColumnGrain = 2 * kWidth;
  static constexpr int kDepthGrain = 8;

  // Each line of `right` is a column. Lines are transposed in registers, so that a lane sums its
  // terms in order.
  HWY_NOINLINE void add_along_lines() const {
    for (int column = 0; column < columns; column += kColumnGrain) {
      for (int row = 0; row < rows; row += kMostRows) {
        constexpr std::array kKernels = {&FewRows::add_lines<1>, &FewRows::add_lines<2>,
                                         &FewRows::add_lines<3>, &FewRows::add_lines<4>};
        (this->*kKernels[lesser(rows - row, kMostRows) - 1])(row, column);
      }
    }
  }

  // Each line of `right` is a place of the summed axis. A block's sums stay in `partial`, so that
  // the lines are read from end to end.
  HWY_NOINLINE void add_across_lines(Matrix<Real> partial) const {
    for (i64 first = 0; first < depth; first += kDepthBlock) {
      partial.clear(rows);
      const i64 end = lesser(first + kDepthBlock, depth);
      for (i64 k = first; k < end; k += kCellsAtOnce * Format::kDepth) add_cells(k, partial);
      for (int row = 0; row < rows; ++row) add_scaled(partial[row], Real{1}, columns, sums[row]);
    }
  }

  Matrix<Real> left;
  Matrix<const Stored> right;
  Matrix<Real> sums;
  int rows, columns;
  i64 depth;

 private:
  static constexpr int kMostRows = 4;
  static constexpr int kVectors = kColumnGrain / kWidth;
  static constexpr int kCellsAtOnce = 4;

  template <int kRows>
  HWY_NOINLINE void add_lines(int first_row, int column) const {
    const i64 stride = right.stride;
    const i64 left_stride = left.stride;
    const Real* cells = left[first_row];
    const Stored* from = right[column];
    // The processor cannot foresee so many short runs. The next lines usually follow these.
    const auto* ahead = reinterpret_cast<const char*>(right[column + kColumnGrain]);
    for (i64 first = 0; first < depth; first += kDepthBlock) {
      std::array<V, size_t{kRows} * kVectors> block{};
#pragma GCC unroll 8
      for (V& sum : block) sum = splat<Real>(0);
      const Stored* end = from + lesser<i64>(kDepthBlock, depth - first);
      for (; from < end; from += Reader::kElements, cells += Reader::kCells) {
#pragma GCC unroll 8
        for (int i = 0; i < kColumnGrain * 16 / kCacheLine; ++i, ahead += kCacheLine) {
          __builtin_prefetch(ahead, 0, 2);
        }
#pragma GCC unroll 2
        for (int j = 0; j < kVectors; ++j) {
          const auto add = [&](int cell, V vector) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
            for (int i = 0; i < kRows; ++i) {
              V& sum = block[i * kVectors + j];
              sum = Format::multiply_add(splat(cells[i * left_stride + cell]), vector, sum);
            }
          };
          Reader::along_lines(from + j * kWidth * stride, stride, add);
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kRows * kVectors; ++i) {
        Real* to = sums[first_row + i / kVectors] + column + i % kVectors * kWidth;
        store_as<Real>(block[i] + load_as<Real>(to), to);
      }
    }
  }

  HWY_INLINE void add_cells(i64 k, Matrix<Real> partial) const {
    const Matrix<const Stored> from = right.from(k);
    const Matrix<Real> cells = left.from(0, k / Format::kDepth);
    const int row_count = rows;
    for (int column = 0, end = columns; column < end; column += kColumnGrain) {
      std::array<V, size_t{kCellsAtOnce} * kVectors> vectors{};
#pragma GCC unroll 8
      for (int i = 0; i < kCellsAtOnce * kVectors; ++i) {
        vectors[i] = Reader::across_lines(
            from[i / kVectors * Format::kDepth] + column + i % kVectors * kWidth, from.stride);
      }
      for (int row = 0; row < row_count; ++row) {
        Real* to = partial[row] + column;
        V first = load_as<Real>(to);
        V second = load_as<Real>(to + kWidth);
#pragma GCC unroll 4
        for (int cell = 0; cell < kCellsAtOnce; ++cell) {
          const V factor = splat(cells[row][cell]);
          first = Format::multiply_add(factor, vectors[2 * cell], first);
          second = Format::multiply_add(factor, vectors[2 * cell + 1], second);
        }
        store_as<Real>(first, to);
        store_as<Real>(second, to + kWidth);
      }
    }
  }
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
