// The two formats in which matrices enter a product.
//
// A cell is one lane's worth of the axis that a product sums over: a float or double, or two
// bfloat16 values in a float's bits. Cells run either along a matrix's rows or across them.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_MATMUL_FORMATS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_MATMUL_FORMATS_INL_H_
#undef TRUEATTN_CPU_MATMUL_FORMATS_INL_H_
#else
#define TRUEATTN_CPU_MATMUL_FORMATS_INL_H_
#endif

#include <array>
#include <cstring>

#include "cpu/line.h"
#include "cpu/matmul/matrix.h"
#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

inline constexpr int kRegisters = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 16 : 32;

template <class R>
struct PlainFormat {
  using Real = R;
  using V = Vec<Real>;
  static constexpr int kDepth = 1;  // Elements in a cell.

  static HWY_INLINE V multiply_add(V a, V b, V sum) { return hn::MulAdd(a, b, sum); }

  // As a product takes them.
  static HWY_INLINE V rounded(V x) { return x; }

  static HWY_INLINE void pack_along(const Line& line, int count, Real* to) {
    load_row(line.data, line.type, line.stride, count, to);
  }

  // Each returns its result, in `to` unless the argument serves as it is.
  static Matrix<Real> across(Matrix<Real> along, int /*rows*/, int /*columns*/,
                             Matrix<Real> /*to*/) {
    return along;
  }
  static Matrix<Real> round_along(Matrix<Real> reals, int /*rows*/, int /*columns*/,
                                  Matrix<Real> /*to*/) {
    return reals;
  }
  static void round_across_in_place(Matrix<Real> /*reals*/, int /*rows*/, int /*columns*/) {}
};

struct PairFormat {
  using Real = float;
  using V = Vec<float>;
  using Halves = hn::Repartition<hwy::bfloat16_t, Tag<float>>;
  static constexpr int kDepth = 2;
  static constexpr int kWidth = kLanes<float>;

  static HWY_INLINE V multiply_add(V a, V b, V sum) {
    V odd_sum = hn::Zero(Tag<float>());
    sum = hn::ReorderWidenMulAccumulate(Tag<float>(), hn::BitCast(Halves(), a),
                                        hn::BitCast(Halves(), b), sum, odd_sum);
    return HWY_NATIVE_DOT_BF16 ? sum : sum + odd_sum;
  }

  static HWY_INLINE V ones() { return round(splat(1.0F), splat(1.0F)); }

  static HWY_INLINE V rounded(V x) {
    return hn::PromoteTo(Tag<float>(), hn::DemoteTo(hn::Rebind<hwy::bfloat16_t, Tag<float>>(), x));
  }

  // The cells of two consecutive vectors.
  static HWY_INLINE V round(V first, V second) {
    return hn::BitCast(Tag<float>(), hn::OrderedDemote2To(Halves(), first, second));
  }

  static HWY_INLINE void pack_along(const Line& line, int count, float* to) {
    auto* bytes = reinterpret_cast<u8*>(to);
    int done = 0;
    for (; line.stride == 1 && done + 2 * kWidth <= count; done += 2 * kWidth) {
      std::memcpy(bytes + 2 * i64{done}, line.data + 2 * i64{done}, sizeof(V));
    }
    for (; done < count; ++done) std::memcpy(bytes + 2 * i64{done}, line.at(done), 2);
    if (count % 2 != 0) std::memset(bytes + 2 * i64{count}, 0, 2);
  }

  static Matrix<float> across(Matrix<float> along, int rows, int columns, Matrix<float> to) {
    const Tag<uint32_t> words;
    const auto load = [&](int row, int column) HWY_ATTR {
      if (row == rows) return hn::Zero(words);
      const auto cells = hn::LoadU(hn::Half<Tag<float>>(), along[row] + column / 2);
      return hn::PromoteTo(words, hn::BitCast(hn::Rebind<uint16_t, Tag<float>>(), cells));
    };
    for (int row = 0; row < rows; row += 2) {
      for (int column = 0; column < columns; column += kWidth) {
        const auto cells = hn::Or(load(row, column), hn::ShiftLeft<16>(load(row + 1, column)));
        store_as<float>(hn::BitCast(Tag<float>(), cells), to[row / 2] + column);
      }
    }
    return to;
  }

  static Matrix<float> round_along(Matrix<float> reals, int rows, int columns, Matrix<float> to) {
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; column += 2 * kWidth) {
        const float* from = reals[row] + column;
        store_as<float>(round(load_as<float>(from), load_as<float>(from + kWidth)),
                        to[row] + column / 2);
      }
    }
    return to;
  }

  static void round_across_in_place(Matrix<float> reals, int rows, int columns) {
    const Tag<uint16_t> halves;
    const auto lane = hn::Iota(halves, 0);
    const auto zipped =
        hn::IndicesFromVec(halves, hn::ShiftRight<1>(lane) +
                                       hn::And(lane, hn::Set(halves, 1)) * hn::Set(halves, kWidth));
    for (int row = 0; row < rows; row += 2) {
      for (int column = 0; column < columns; column += kWidth) {
        const V next = row + 1 < rows ? load_as<float>(reals[row + 1] + column) : splat(0.0F);
        const auto both = hn::BitCast(halves, round(load_as<float>(reals[row] + column), next));
        store_as<float>(hn::BitCast(Tag<float>(), hn::TableLookupLanes(both, zipped)),
                        reals[row / 2] + column);
      }
    }
  }
};

#ifdef TRUEATTN_EMULATE_BF16_DOT
inline constexpr bool kHasPairs = HWY_NATIVE_DOT_BF16 || HWY_TARGET == HWY_AVX2;
#else
inline constexpr bool kHasPairs = HWY_NATIVE_DOT_BF16;
#endif

// The copy for bfloat16 dot products holds nothing else: other types run in the next best copy.
static_assert(!HWY_NATIVE_DOT_BF16 || HWY_TARGET != HWY_STATIC_TARGET);
template <class Format>
inline constexpr bool kCompiledHere = Format::kDepth == 2 ? kHasPairs : !HWY_NATIVE_DOT_BF16;

// Calls visit(Format{}) with the format that serves `type`.
template <class Visit>
void with_format(DType type, const Visit& visit) {
  if constexpr (kCompiledHere<PairFormat>) {
    if (type == DType::kBFloat16) return visit(PairFormat{});
  }
  if constexpr (kCompiledHere<PlainFormat<float>>) {
    type == DType::kFloat64 ? visit(PlainFormat<double>{}) : visit(PlainFormat<float>{});
  }
}

template <class Real>
HWY_INLINE void add_scaled(const Real* from, Real factor, int count, Real* sums) {
  int i = 0;
  for (; i + kLanes<Real> <= count; i += kLanes<Real>) {
    store_as<Real>(load_as<Real>(sums + i) + splat(factor) * load_as<Real>(from + i), sums + i);
  }
  for (; i < count; ++i) sums[i] += factor * from[i];
}

// One cell for each lane, from lines `stride` bytes apart that a product sums over.
template <class Format, class Stored, class Real = typename Format::Real>
HWY_INLINE Vec<Real> load_cells_across(const Stored* line, i64 stride) {
  const Vec<Real> first = load_as<Real>(line);
  if constexpr (Format::kDepth == 1) {
    return first;
  } else {
    const Tag<uint32_t> words;
    const char* const next = reinterpret_cast<const char*>(line) + stride;
    const auto second = hn::BitCast(words, load_as<Real>(reinterpret_cast<const Stored*>(next)));
    return hn::BitCast(Tag<Real>(), hn::Or(hn::ShiftRight<16>(hn::BitCast(words, first)), second));
  }
}

template <class Format>
constexpr int cells(int elements) {
  return (elements + Format::kDepth - 1) / Format::kDepth;
}

// kBytes from each of several rows `step` apart, as one vector.
template <int kBytes = 16, class D>
HWY_INLINE hn::Vec<D> load_blocks(D d, const hn::TFromD<D>* from, i64 step) {
  constexpr int kBlocks = HWY_MAX_LANES_D(D) * sizeof(hn::TFromD<D>) / kBytes;
  if constexpr (kBlocks == 1) {
    return hn::LoadU(d, from);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, load_blocks<kBytes>(half, from + kBlocks / 2 * step, step),
                       load_blocks<kBytes>(half, from, step));
  }
}

template <class Real>
using Blocks = std::array<Vec<Real>, 16 / sizeof(Real)>;

// Transposes the square that the vectors' first 16 bytes form, and likewise each further one.
template <class Real>
HWY_INLINE Blocks<Real> transpose_blocks(const Blocks<Real>& rows) {
  const Tag<Real> d;
  if constexpr (sizeof(Real) == 8) {
    return {hn::InterleaveLower(d, rows[0], rows[1]), hn::InterleaveUpper(d, rows[0], rows[1])};
  } else {
    const auto even_lower = hn::InterleaveLower(d, rows[0], rows[2]);
    const auto odd_lower = hn::InterleaveLower(d, rows[1], rows[3]);
    const auto even_upper = hn::InterleaveUpper(d, rows[0], rows[2]);
    const auto odd_upper = hn::InterleaveUpper(d, rows[1], rows[3]);
    return {hn::InterleaveLower(d, even_lower, odd_lower),
            hn::InterleaveUpper(d, even_lower, odd_lower),
            hn::InterleaveLower(d, even_upper, odd_upper),
            hn::InterleaveUpper(d, even_upper, odd_upper)};
  }
}

// Turns kLanes rows into as many columns. The loads place the 16-byte blocks, so that the shuffles
// can stay within them, where they are cheap.
template <class Real>
HWY_INLINE void transpose(Matrix<Real> from, int columns, Matrix<Real> to) {
  const Tag<Real> d;
  constexpr int kBlock = 16 / sizeof(Real);
  for (int column = 0; column < columns; column += kBlock) {
    Blocks<Real> rows{};
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; ++i)
      rows[i] = load_blocks(d, from[i] + column, kBlock * from.stride);
    const Blocks<Real> turned = transpose_blocks<Real>(rows);
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; ++i) hn::StoreU(turned[i], d, to[column + i]);
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
