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

// Packs lines `first` to `first + count` of a walk into the first rows of `to`.
template <class Format, class Walk>
HWY_INLINE void pack_lines(const Walk& lines, int first, int count,
                           Matrix<typename Format::Real> to) {
  const int columns = lines.columns();
  with_stored_type<typename Format::Real>(lines.type(), [&]<class Stored>(Stored) HWY_ATTR {
    const Walk local = lines;  // Stores cannot alias this copy, so it stays in registers.
    for (int i = 0; i < count; ++i) {
      const Line line = local[first + i];
      Format::pack_along({line.data, type_of<Stored>(), line.stride}, columns, to[i]);
    }
  });
}

template <class Format>
HWY_NOINLINE void pack_rows(const Lines& lines, std::span<const Row> rows, int columns,
                            Matrix<typename Format::Real> to) {
  pack_lines<Format>(LineWalk(lines, rows, columns), 0, static_cast<int>(rows.size()), to);
}

template <class Format>
HWY_NOINLINE void pack_keys(const LineWalk<KeyOffset>& keys, int first, int count,
                            Matrix<typename Format::Real> to) {
  pack_lines<Format>(keys, first, count, to);
}

// Columns of a tile come in multiples of this: two vectors, which round to one of pairs.
inline constexpr int kGrain = kHasPairs ? kMaxGrain : greater(16, 2 * kLanes<float>);

// One column for each key, and zeros up to the grain. `staging` holds a vector's worth of keys.
template <class Format, class Real = typename Format::Real>
void pack_keys_transposed(const LineWalk<KeyOffset>& from, int count, Matrix<Real> staging,
                          Matrix<Real> to) {
  for (int done = 0; done < round_up(count, kGrain); done += kLanes<Real>) {
    const int keys = clamped(count - done, 0, kLanes<Real>);
    pack_keys<Format>(from, done, keys, staging);
    if (keys < kLanes<Real>) staging.from(keys).clear(kLanes<Real> - keys);
    transpose(staging, cells<Format>(from.columns()), to.from(0, done));
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
