// Packs a unit's rows and keys into the formats of the matrix product.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_PACKING_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_PACKING_INL_H_
#undef TRUEATTN_CPU_ATTENTION_PACKING_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_PACKING_INL_H_
#endif

#include "cpu/attention/key_lines.h"
#include "cpu/matmul/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Calls visit(i, line) for lines `first` to `first + count` of a list, with i from 0. The lines'
// type is a constant there, so that converting them takes no branch.
template <class Real, class List, class Visit>
HWY_INLINE void for_each_line(const List& lines, int first, int count, const Visit& visit) {
  with_stored_type<Real>(lines.lines.first.type, [&]<class Stored>(Stored) HWY_ATTR {
    const List local = lines;  // Stores cannot alias these copies, so they stay in registers.
    const Visit local_visit = visit;
    for (int i = 0; i < count; ++i) {
      const Line line = local[first + i];
      local_visit(i, Line{line.data, type_of<Stored>(), line.stride});
    }
  });
}

// Packs lines `first` to `first + count` of a list into the first rows of `to`.
template <class Format, class List>
HWY_INLINE void pack_lines(const List& lines, int first, int count,
                           Matrix<typename Format::Real> to) {
  for_each_line<typename Format::Real>(
      lines, first, count,
      [ to, columns = lines.columns ](int i, const Line& line) HWY_ATTR
      __attribute__((always_inline)) { Format::pack_along(line, columns, to[i]); });
}

// Stores each row of `from` times factor_of(row).
template <class Real, class List, class Factor>
HWY_INLINE void store_lines(Matrix<Real> from, const Factor& factor_of, const List& to) {
  for_each_line<Real>(
      to, 0, to.count(),
      [ =, columns = to.columns ](int i, const Line& line) HWY_ATTR __attribute__((always_inline)) {
        store_row<Real>(from[i], factor_of(i), columns, line.data, line.type, line.stride);
      });
}

// What rounding took from `out`, which holds factor * values. It overwrites the values.
template <class Real>
void write_residue(Real* values, Real factor, int v_dim, const Line& out, const Line& residue) {
  // A piece at a time, as the widest head would take too much of a caller's stack.
  constexpr int kPiece = 512;
  std::array<Real, kPiece> rounded;
  for (int first = 0; first < v_dim; first += kPiece) {
    const int count = lesser(v_dim - first, kPiece);
    load_row(out.at(first), out.type, out.stride, count, rounded.data());
    for (int e = 0; e < count; e += kLanes<Real>) {
      Real* const at = values + first + e;
      store_as<Real>(load_as<Real>(at) * splat(factor) - load_as<Real>(&rounded[e]), at);
    }
  }
  store_row<Real>(values, 1, v_dim, residue.data, residue.type, residue.stride);
}

template <class Format>
HWY_NOINLINE void pack_rows(const Lines& lines, std::span<const Row> rows, int columns,
                            Matrix<typename Format::Real> to) {
  pack_lines<Format>(LineList(lines, rows, columns), 0, static_cast<int>(rows.size()), to);
}

template <class Format>
HWY_NOINLINE void pack_keys(const LineList<KeyOffset>& keys, int first, int count,
                            Matrix<typename Format::Real> to) {
  pack_lines<Format>(keys, first, count, to);
}

// Columns of a tile come in multiples of this: two vectors, which round to one of pairs.
inline constexpr int kGrain = kHasPairs ? kMaxGrain : greater(16, 2 * kLanes<float>);

// One column for each key, and zeros up to the grain. `staging` holds a vector's worth of keys.
template <class Format, class Real = typename Format::Real>
void pack_keys_transposed(const LineList<KeyOffset>& from, int count, Matrix<Real> staging,
                          Matrix<Real> to) {
  for (int done = 0; done < round_up(count, kGrain); done += kLanes<Real>) {
    const int keys = clamped(count - done, 0, kLanes<Real>);
    pack_keys<Format>(from, done, keys, staging);
    if (keys < kLanes<Real>) staging.from(keys).clear(kLanes<Real> - keys);
    transpose(staging, cells<Format>(from.columns), to.from(0, done));
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
