// Loads vectors of cells from a factor's lines, and packs them chain by chain.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LINEAR_CELLS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LINEAR_CELLS_INL_H_
#undef TRUEATTN_CPU_LINEAR_CELLS_INL_H_
#else
#define TRUEATTN_CPU_LINEAR_CELLS_INL_H_
#endif

#include <array>

#include "cpu/linear/factor_reader.h"
#include "cpu/matmul/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

template <class Format, class Stored>
struct Cells {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using Lines = Matrix<const Stored>;
  static constexpr int kWidth = kLanes<Real>;
  // The elements in a round, which gives each chain one cell.
  static constexpr int kRound = kChains<Real> * Format::kDepth;
  static constexpr int kRoundsAtOnce = 16 / sizeof(Stored) / kRound;

  static Lines lines_of(const FactorReader::Part& part) {
    return {static_cast<const Stored*>(part.data), part.stride};
  }

  // From lines that are summed over: one cell for each lane.
  static HWY_INLINE V across(Lines from) {
    return load_cells_across<Format>(from.data, from.stride * i64{sizeof(Stored)});
  }

  // From lines that are kept: rounds of every kChains-th line, one line in each 16 bytes.
  static HWY_INLINE std::array<V, kRoundsAtOnce> along(Lines from) {
    const i64 step = kChains<Real> * from.stride;
    if constexpr (sizeof(Stored) > 2) {
      return {load_blocks(Tag<Real>(), from.data, step)};
    } else if constexpr (hwy::IsSame<Stored, hwy::float16_t>()) {
      return {widen_float16(from.data, step), widen_float16(from.data + kRound, step)};
    } else {
      const Tag<uint16_t> d;
      const auto bits = load_blocks(d, reinterpret_cast<const uint16_t*>(from.data), step);
      if constexpr (Format::kDepth == 2) {
        return {hn::BitCast(Tag<Real>(), bits)};
      } else {
        return {hn::BitCast(Tag<Real>(), hn::InterleaveLower(d, hn::Zero(d), bits)),
                hn::BitCast(Tag<Real>(), hn::InterleaveUpper(d, hn::Zero(d), bits))};
      }
    }
  }

  // Gives each cell a row, and each chain a run of rows. Columns are filled up to a whole vector.
  static HWY_NOINLINE void pack_across(FactorReader& factor, Span kept, Span depth,
                                       Matrix<Real> to) {
    for (int done = 0; done < kept.count;) {
      const auto part = factor.read({kept.first + done, kept.count - done}, depth, kWidth);
      (factor.keeps_lines() ? transpose_lines : copy_lines)(
          lines_of(part), part.kept, depth.padded() / kRound, to.from(0, done));
      done += part.kept;
    }
  }

 private:
  static HWY_INLINE V widen_float16(const Stored* from, i64 step) {
    const hn::Rebind<uint16_t, Tag<Real>> d;
    std::array<Stored, kWidth> elements;
    hn::StoreU(load_blocks<8>(d, reinterpret_cast<const uint16_t*>(from), step), d,
               reinterpret_cast<uint16_t*>(elements.data()));
    return load_as<Real>(elements.data());
  }

  static void transpose_lines(Lines from, int columns, int rounds, Matrix<Real> to) {
    for (int column = 0; column < columns; column += kWidth) {
      for (int round = 0; round < rounds; round += kRoundsAtOnce) {
        std::array<Blocks<Real>, kRoundsAtOnce> blocks{};
#pragma GCC unroll 4
        for (int j = 0; j < kChains<Real>; ++j) {
          const auto loaded = along(from.from(column + j, round * kRound));
#pragma GCC unroll 2
          for (int i = 0; i < kRoundsAtOnce; ++i) blocks[i][j] = loaded[i];
        }
#pragma GCC unroll 2
        for (int i = 0; i < kRoundsAtOnce; ++i) {
          const Blocks<Real> chains = transpose_blocks<Real>(blocks[i]);
#pragma GCC unroll 4
          for (int j = 0; j < kChains<Real>; ++j) {
            store_as<Real>(chains[j], to[j * rounds + round + i] + column);
          }
        }
      }
    }
  }

  static void copy_lines(Lines from, int columns, int rounds, Matrix<Real> to) {
    for (int cell = 0; cell < rounds * kChains<Real>; ++cell) {
      Real* row = to[cell % kChains<Real> * rounds + cell / kChains<Real>];
      for (int column = 0; column < columns; column += kWidth) {
        store_as<Real>(across(from.from(cell * Format::kDepth, column)), row + column);
      }
    }
  }
};

// One place of the kept axis, with its cells in order and padded.
template <class Format, class Real = typename Format::Real>
HWY_NOINLINE void pack_in_order(FactorReader& factor, i64 kept, Span depth, Real* to) {
  Format::pack_along(factor.along(kept, depth), depth.count, to);
  std::fill(to + cells<Format>(depth.count), to + cells<Format>(depth.padded()), Real{0});
}

// Gives each chain a run of the cells.
template <class Real>
HWY_NOINLINE void sort_into_chains(Real* from, int rounds, Real* to) {
  int round = 0;
  for (; round + kLanes<Real> <= rounds; round += kLanes<Real>) {
    transpose<Real>({from + round * kChains<Real>, kChains<Real>}, kChains<Real>,
                    {to + round, rounds});
  }
  for (int cell = round * kChains<Real>; cell < rounds * kChains<Real>; ++cell) {
    to[cell % kChains<Real> * rounds + cell / kChains<Real>] = from[cell];
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
