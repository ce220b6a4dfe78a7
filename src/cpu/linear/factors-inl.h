// Reads the cells of a product's factors: in place, a vector at a time, or into packed blocks.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LINEAR_FACTORS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LINEAR_FACTORS_INL_H_
#undef TRUEATTN_CPU_LINEAR_FACTORS_INL_H_
#else
#define TRUEATTN_CPU_LINEAR_FACTORS_INL_H_
#endif

#include <algorithm>
#include <array>
#include <ranges>

#include "cpu/linear/plan.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Some places along an axis.
struct Span {
  i64 first;
  int count;
};

// Up to `most` places from `first` on, and none from `end` on.
inline Span span_of(i64 first, int most, i64 end) {
  return {first, static_cast<int>(clamped<i64>(end - first, 0, most))};
}

inline Line line_of(const layers::Lines& lines, DType type, i64 line, i64 element) {
  return {static_cast<char*>(lines.data) + lines.offset(line, element) * size_of(type), type,
          lines.step};
}

// Calls visit(Stored{}) with the C++ type of `type`, which Format must serve.
template <class Format, class Visit>
HWY_INLINE void with_elements(DType type, const Visit& visit) {
  if constexpr (Format::kDepth == 2) {
    visit(hwy::bfloat16_t{});
  } else if constexpr (sizeof(typename Format::Real) == 8) {
    visit(double{});
  } else {
    with_stored_type<float>(type, visit);
  }
}

// Vectors of cells from contiguous lines `stride` apart. Each lane has a place of the kept axis.
template <class Format, class Stored>
struct CellReader {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  static constexpr int kWords = 16 / sizeof(Real);
  static constexpr int kElements = 16 / sizeof(Stored);
  static constexpr int kCells = kElements / Format::kDepth;

  // Where the lines are summed over: one cell.
  static HWY_INLINE V across_lines(const Stored* from, i64 stride) {
    if constexpr (Format::kDepth == 1) {
      return load_as<Real>(from);
    } else {
      const auto first = hn::BitCast(Tag<uint32_t>(), load_as<Real>(from));
      const auto second = hn::BitCast(Tag<uint32_t>(), load_as<Real>(from + stride));
      return hn::BitCast(Tag<Real>(), hn::Or(hn::ShiftRight<16>(first), second));
    }
  }

  // Where they are kept: calls use(cell, vector) for the kCells cells in 16 bytes of each line.
  template <class Use>
  static HWY_INLINE void along_lines(const Stored* from, i64 stride, const Use& use) {
    const auto words = transposed_words(from, stride);
#pragma GCC unroll 4
    for (int i = 0; i < kWords; ++i) {
      if constexpr (kCells == kWords) {
        use(i, words[i]);
      } else {
        const auto bits = hn::BitCast(Tag<uint32_t>(), words[i]);
        use(2 * i, widened<0>(bits));
        use(2 * i + 1, widened<16>(bits));
      }
    }
  }

 private:
  static HWY_INLINE std::array<V, kWords> transposed_words(const Stored* from, i64 stride) {
    using Bits = hwy::MakeUnsigned<Stored>;
    using Loaded = hwy::If<sizeof(Stored) == 2, Bits, Stored>;
    const hn::Repartition<Loaded, Tag<Real>> loaded;
    std::array<V, kWords> lines{};
#pragma GCC unroll 4
    for (int i = 0; i < kWords; ++i) {
      const auto* line = reinterpret_cast<const Loaded*>(from + i * stride);
      lines[i] = hn::BitCast(Tag<Real>(), load_blocks(loaded, line, kWords * stride));
    }
    return transpose_blocks<Real>(lines);
  }

  // The 16-bit number that starts at bit kShift of each lane.
  template <int kShift>
  static HWY_INLINE V widened(Vec<uint32_t> bits) {
    if constexpr (hwy::IsSame<Stored, hwy::bfloat16_t>()) {
      return hn::BitCast(Tag<Real>(), kShift == 0
                                          ? hn::ShiftLeft<16>(bits)
                                          : hn::And(bits, hn::Set(Tag<uint32_t>(), 0xffff0000)));
    } else {
      const hn::Rebind<uint16_t, Tag<Real>> halves;
      const hn::Rebind<Stored, Tag<Real>> stored;
      std::array<Stored, kLanes<Real>> elements;
      hn::StoreU(hn::BitCast(stored, hn::TruncateTo(halves, hn::ShiftRight<kShift>(bits))), stored,
                 elements.data());
      return load_as<Real>(elements.data());
    }
  }
};

// A factor of a product, with any strides.
template <class Format>
class FactorPacker {
 public:
  using Real = typename Format::Real;

  FactorPacker(const Factor& factor, DType type) : factor_(factor), type_(type) {}

  // One place of the kept axis, with its cells in a row.
  void pack_along(i64 kept, Span depth, Real* to) const {
    if (factor_.keeps_lines) return Format::pack_along(line(kept, depth.first), depth.count, to);
    // The summed axis may be several, so each element is found by itself.
    std::array<double, kDepthBlock> gathered;
    const Line elements{reinterpret_cast<char*>(gathered.data()), type_, 1};
    for (int k = 0; k < depth.count; ++k) {
      std::memcpy(elements.at(k), line(depth.first + k, kept).data, size_of(type_));
    }
    Format::pack_along(elements, depth.count, to);
  }

  // A row for each cell, filled up with zeros to a whole vector.
  HWY_NOINLINE void pack_across(Span kept, Span depth, Matrix<Real> to) const {
    const int rest = kept.count % kWidth;
    for (int cell = 0; rest > 0 && cell < cells<Format>(depth.count); ++cell) {
      store_as<Real>(splat<Real>(0), to[cell] + kept.count - rest);
    }
    with_elements<Format>(type_, [&]<class Stored>(Stored) HWY_ATTR {
      factor_.keeps_lines ? transpose_lines<Stored>(kept, depth, to)
                          : copy_lines<Stored>(kept, depth, to);
    });
  }

  void enqueue(Span kept, Span depth, PrefetchQueue& queue) const {
    struct All {
      Line operator[](i64 index) const { return packer.line(index, element); }

      const FactorPacker& packer;
      i64 element;
      Line first;
    };
    const Span lines = factor_.keeps_lines ? kept : depth;
    const Span elements = factor_.keeps_lines ? depth : kept;
    if (lines.count == 0 || elements.count == 0) return;
    queue.add(All{*this, elements.first, line(0, 0)},
              std::views::iota(lines.first, lines.first + lines.count), 0, elements.count);
  }

 private:
  static constexpr int kWidth = kLanes<Real>;

  Line line(i64 index, i64 element) const { return line_of(factor_, type_, index, element); }

  template <class Stored>
  const Stored* elements(i64 index, i64 element) const {
    return static_cast<const Stored*>(factor_.data) + factor_.offset(index, element);
  }

  template <class Stored>
  HWY_INLINE void transpose_lines(Span kept, Span depth, Matrix<Real> to) const {
    using Reader = CellReader<Format, Stored>;
    const int columns = is_dense(factor_) ? kept.count / kWidth * kWidth : 0;
    const int whole = depth.count / Reader::kElements * Reader::kElements;
    const i64 stride = factor_.stride[0];
    for (int column = 0; column < columns; column += kWidth) {
      const auto* from = elements<Stored>(kept.first + column, depth.first);
      Matrix<Real> next = to.from(0, column);
      for (int k = 0; k < whole; k += Reader::kElements, next = next.from(Reader::kCells)) {
        Reader::along_lines(from + k, stride, [&](int cell, Vec<Real> vector) HWY_ATTR {
          store_as<Real>(vector, next[cell]);
        });
      }
    }
    for (int column = whole == depth.count ? columns : 0; column < kept.count; ++column) {
      const int done = column < columns ? whole : 0;
      pack_column(kept.first + column, {depth.first + done, depth.count - done},
                  to.from(done / Format::kDepth, column));
    }
  }

  template <class Stored>
  HWY_INLINE void copy_lines(Span kept, Span depth, Matrix<Real> to) const {
    const int columns = factor_.step == 1 ? kept.count / kWidth * kWidth : 0;
    const int whole = depth.count / Format::kDepth;
    for (int cell = 0; columns > 0 && cell < whole; ++cell) {
      const i64 k = depth.first + i64{cell} * Format::kDepth;
      const auto* from = elements<Stored>(k, kept.first);
      const i64 stride = elements<Stored>(k + Format::kDepth - 1, kept.first) - from;
      for (int column = 0; column < columns; column += kWidth) {
        store_as<Real>(CellReader<Format, Stored>::across_lines(from + column, stride),
                       to[cell] + column);
      }
    }
    const int paired = whole * Format::kDepth;
    for (int column = paired == depth.count ? columns : 0; column < kept.count; ++column) {
      const int done = column < columns ? paired : 0;
      pack_column(kept.first + column, {depth.first + done, depth.count - done},
                  to.from(done / Format::kDepth, column));
    }
  }

  // For edges, and for strides that allow no vectors.
  HWY_NOINLINE void pack_column(i64 kept, Span depth, Matrix<Real> to) const {
    std::array<Real, kDepthBlock> row;
    pack_along(kept, depth, row.data());
    for (int cell = 0; cell < cells<Format>(depth.count); ++cell) to[cell][0] = row[cell];
  }

  const Factor& factor_;
  DType type_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
