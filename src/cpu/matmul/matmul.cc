// Blocks of C stay in registers while cells of A are broadcast against vectors of B.
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/matmul/matmul.cc"
#include <hwy/foreach_target.h>

#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

template <class Format, Left kLeft>
class Matmul {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using M = Matrix<Real>;

  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kMostRows = 6;
  static constexpr int kMostVectors = 4;
  static constexpr int kRoundBytes = 1536;  // Of multiply-adds.

  // Beside the sums, registers hold a row of B and a cell of A.
  static constexpr int rows_that_fit(int vectors) {
    return lesser(kMostRows, (kRegisters - 1) / vectors - 1);
  }
  static constexpr int vectors_that_fit(int rows) {
    return lesser(kMostVectors, (kRegisters - 1) / (rows + 1));
  }

  // A vertical panel of C, computed from the top.
  struct Panel {
    M a, b, c;
    int cells;
    Result result;
    PrefetchQueue* queue;
    const Real* decays;
  };

  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply_blocks(Panel& panel, int blocks) {
    const i64 a_stride = panel.a.stride;
    const i64 row_step = kLeft == Left::kAsStored ? a_stride : 1;
    const i64 cell_step = kLeft == Left::kAsStored ? 1 : a_stride;
    const M b = panel.b;
    const int cells = panel.cells;
    const bool add = panel.result == Result::kAdd;
    const Real* a_block = panel.a.data;
    const Real* decays = panel.decays;
    M c = panel.c;
    // Memory delivers about one line in a round. A long block fetches less often, to disturb less.
    constexpr int kRoundCells = clamped<int>(kRoundBytes / (sizeof(V) * kRows * kVectors), 1, 4);
    constexpr int kMostLines = 32;
    const int rounds_per_line = (cells / kRoundCells + kMostLines - 1) / kMostLines;
    const int lines = rounds_per_line == 0 ? 0 : cells / kRoundCells / rounds_per_line;
    for (int block = 0; block < blocks; ++block) {
      PrefetchQueue* const queue = panel.queue == nullptr ? nullptr : panel.queue->waiting();
      std::array<const char*, kMostLines> ahead;
      if (queue != nullptr) queue->take(ahead.data(), lines);
      std::array<V, size_t{kRows} * kVectors> sums{};
#pragma GCC unroll 24
      for (V& sum : sums) sum = splat<Real>(0);
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        if (i % kVectors * sizeof(V) % kCacheLine == 0)
          __builtin_prefetch(c[i / kVectors] + i % kVectors * kWidth);
      }
      const Real* a = a_block;
      const Real* b_row = b.data;
      const auto add_cell = [&]() HWY_ATTR __attribute__((always_inline)) {
        std::array<V, kVectors> right{};
#pragma GCC unroll 4
        for (int j = 0; j < kVectors; ++j) right[j] = load_as<Real>(b_row + j * kWidth);
#pragma GCC unroll 6
        for (int i = 0; i < kRows; ++i) {
          const V left = splat(a[i * row_step]);
#pragma GCC unroll 4
          for (int j = 0; j < kVectors; ++j) {
            sums[i * kVectors + j] = Format::multiply_add(left, right[j], sums[i * kVectors + j]);
          }
        }
        a += cell_step;
        b_row += b.stride;
      };
      int cell = 0;
      for (int line = 0; queue != nullptr && line < lines; ++line) {
        __builtin_prefetch(ahead[line], 0, 2);
        for (int round = 0; round < rounds_per_line; ++round, cell += kRoundCells) {
#pragma GCC unroll 4
          for (int i = 0; i < kRoundCells; ++i) add_cell();
        }
      }
#pragma GCC unroll 2
      for (; cell < cells; ++cell) add_cell();
      if (add && decays != nullptr) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i) {
          sums[i] = hn::MulAdd(load_as<Real>(c[i / kVectors] + i % kVectors * kWidth),
                               splat(decays[i / kVectors]), sums[i]);
        }
        decays += kRows;
      } else if (add) {
#pragma GCC unroll 24
        for (int i = 0; i < kRows * kVectors; ++i) {
          sums[i] = sums[i] + load_as<Real>(c[i / kVectors] + i % kVectors * kWidth);
        }
      }
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i)
        store_as<Real>(sums[i], c[i / kVectors] + i % kVectors * kWidth);
      a_block += kRows * row_step;
      c = c.from(kRows);
    }
    panel.a.data += i64{blocks} * kRows * row_step;
    panel.c = c;
    panel.decays = decays;
  }

  using Kernel = void (*)(Panel&, int);

  template <int kIndex>
  static constexpr Kernel kernel_at() {
    constexpr int kRows = kIndex / kMostVectors + 1;
    constexpr int kVectors = kIndex % kMostVectors + 1;
    if constexpr (kRows <= rows_that_fit(kVectors)) return multiply_blocks<kRows, kVectors>;
    return nullptr;
  }

  template <int... kIndex>
  static constexpr std::array<Kernel, sizeof...(kIndex)> kernel_table(
      std::integer_sequence<int, kIndex...> /*all*/) {
    return {kernel_at<kIndex>()...};
  }

  static void multiply_panel(Panel panel, int rows, int vectors) {
    static constexpr auto kKernels =
        kernel_table(std::make_integer_sequence<int, kMostRows * kMostVectors>());
    const auto multiply = [&](int block_rows, int blocks) {
      if (block_rows > 0 && blocks > 0)
        kKernels[(block_rows - 1) * kMostVectors + vectors - 1](panel, blocks);
    };
    // A thin last block would wait on its own sums, so the last two share their rows evenly.
    const int full = rows_that_fit(vectors);
    const int shared = rows % full == 0 || rows < full ? 0 : full + rows % full;
    multiply(full, (rows - shared) / full);
    multiply(rows < full ? rows : shared - shared / 2, 1);
    multiply(shared / 2, 1);
  }

 public:
  static HWY_NOINLINE void run(M a, M b, M c, ProductShape shape, Result result,
                               PrefetchQueue* queue, const Real* decays) {
    const int widest = vectors_that_fit(lesser(shape.rows, kMostRows));
    const int total = (shape.columns + kWidth - 1) / kWidth;
    for (int done = 0; done < total;) {
      int vectors = lesser(widest, total - done);
      // Likewise, no single vector is left for last.
      if (total - done == widest + 1) vectors = widest == 2 ? 3 : widest - 1;
      multiply_panel({a, b.from(0, done * kWidth), c.from(0, done * kWidth),
                      cells<Format>(shape.depth), result, queue, decays},
                     shape.rows, vectors);
      done += vectors;
    }
  }
};

}  // namespace

template <class Format, Left kLeft, class M>
void matmul(M a, M b, M c, ProductShape shape, Result result, PrefetchQueue* queue,
            const typename Format::Real* decays) {
  if constexpr (kCompiledHere<Format>)
    Matmul<Format, kLeft>::run(a, b, c, shape, result, queue, decays);
}

#define INSTANTIATE(Format, left)                                                                \
  template void matmul<Format, left>(Matrix<Format::Real>, Matrix<Format::Real>,                 \
                                     Matrix<Format::Real>, ProductShape, Result, PrefetchQueue*, \
                                     const Format::Real*)
INSTANTIATE(PlainFormat<float>, Left::kAsStored);
INSTANTIATE(PlainFormat<float>, Left::kTransposed);
INSTANTIATE(PlainFormat<double>, Left::kAsStored);
INSTANTIATE(PlainFormat<double>, Left::kTransposed);
INSTANTIATE(PairFormat, Left::kAsStored);
INSTANTIATE(PairFormat, Left::kTransposed);
#undef INSTANTIATE

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
