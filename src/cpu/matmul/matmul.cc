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
  // Memory delivers a cache line in about the time of so many bytes of multiply-adds.
  static constexpr int kBytesPerFetch = 1536;
  static constexpr int kMostFetches = 512;  // In a panel.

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
    const Real* decays;
    // Each block fetches its share of these.
    const char* const* ahead;
    const char* const* end_ahead;
    int fetches_per_block;
  };

  // Calls visit(index among the sums, row, address). The compiler must not see through the row's
  // address, or it keeps one for each vector, on the stack, and updates them all for every block.
  template <int kRows, int kVectors, class Visit>
  static HWY_INLINE void for_each_vector(M c, const Visit& visit) {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i, c = c.from(1)) {
      asm("" : "+r"(c.data));
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j) visit(i * kVectors + j, i, c.data + j * kWidth);
    }
  }

  template <int kRows, int kVectors>
  static HWY_NOINLINE void multiply_blocks(Panel& panel, int blocks) {
    const i64 row_step = kLeft == Left::kAsStored ? panel.a.stride : 1;
    const i64 cell_step = kLeft == Left::kAsStored ? 1 : panel.a.stride;
    const M b = panel.b;
    const int cells = panel.cells;
    const Real* a_block = panel.a.data;
    M c = panel.c;
    for (int block = 0; block < blocks; ++block) {
      for (i64 left = lesser<i64>(panel.fetches_per_block, panel.end_ahead - panel.ahead); left > 0;
           --left)
        __builtin_prefetch(*panel.ahead++, 0, 2);
      std::array<V, size_t{kRows} * kVectors> sums{};
#pragma GCC unroll 24
      for (V& sum : sums) sum = splat<Real>(0);
      const Real* a = a_block;
      const Real* b_row = b.data;
#pragma GCC unroll 2
      for (int cell = 0; cell < cells; ++cell, a += cell_step, b_row += b.stride) {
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
      }
      if (panel.result == Result::kOverwrite) {
        for_each_vector<kRows, kVectors>(
            c, [&](int n, int /*row*/, Real* at) HWY_ATTR { store_as<Real>(sums[n], at); });
      } else if (const Real* const decays = panel.decays; decays == nullptr) {
        for_each_vector<kRows, kVectors>(c, [&](int n, int /*row*/, Real* at) HWY_ATTR {
          store_as<Real>(sums[n] + load_as<Real>(at), at);
        });
      } else {
        for_each_vector<kRows, kVectors>(c, [&](int n, int row, Real* at) HWY_ATTR {
          store_as<Real>(hn::MulAdd(load_as<Real>(at), splat(decays[row]), sums[n]), at);
        });
        panel.decays += kRows;
      }
      a_block += kRows * row_step;
      c = c.from(kRows);
    }
    panel.a.data += i64{blocks} * kRows * row_step;
    panel.c = c;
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

  static void multiply_panel(Panel panel, int rows, int vectors, PrefetchQueue* queue) {
    static constexpr auto kKernels =
        kernel_table(std::make_integer_sequence<int, kMostRows * kMostVectors>());
    const auto multiply = [&](int block_rows, int blocks) {
      if (block_rows > 0 && blocks > 0)
        kKernels[(block_rows - 1) * kMostVectors + vectors - 1](panel, blocks);
    };
    // A thin last block would wait on its own sums, so the last two share their rows evenly.
    const int full = rows_that_fit(vectors);
    const int shared = rows % full == 0 || rows < full ? 0 : full + rows % full;
    std::array<const char*, kMostFetches> addresses;
    if (queue != nullptr) {
      const i64 multiply_adds = i64{rows} * vectors * kWidth * panel.cells;
      const int fetches =
          queue->take(addresses.data(),
                      static_cast<int>(
                          lesser<i64>(multiply_adds * sizeof(Real) / kBytesPerFetch, kMostFetches)),
                      static_cast<double>(multiply_adds * Format::kDepth));
      panel.ahead = addresses.data();
      panel.end_ahead = panel.ahead + fetches;
      panel.fetches_per_block = (fetches * full + rows - 1) / rows;
    }
    multiply(full, (rows - shared) / full);
    multiply(rows < full ? rows : shared - shared / 2, 1);
    multiply(shared / 2, 1);
  }

 public:
  static HWY_NOINLINE void run(M a, M b, M c, ProductShape shape, Result result,
                               PrefetchQueue* queue, const Real* decays) {
    if (shape.rows == 0 || (queue != nullptr && !queue->has_any())) queue = nullptr;
    const int widest = vectors_that_fit(lesser(shape.rows, kMostRows));
    const int total = (shape.columns + kWidth - 1) / kWidth;
    for (int done = 0; done < total;) {
      int vectors = lesser(widest, total - done);
      // Likewise, no single vector is left for last.
      if (total - done == widest + 1) vectors = widest == 2 ? 3 : widest - 1;
      multiply_panel({a, b.from(0, done * kWidth), c.from(0, done * kWidth),
                      cells<Format>(shape.depth), result, decays, nullptr, nullptr, 0},
                     shape.rows, vectors, queue);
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
