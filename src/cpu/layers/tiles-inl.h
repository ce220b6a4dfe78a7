// Moves elements between arrays of any type and strides, and tiles of float or double. The formulas
// then compile for two types only. An index travels as the bits of an integer as wide as Real.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LAYERS_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LAYERS_TILES_INL_H_
#undef TRUEATTN_CPU_LAYERS_TILES_INL_H_
#else
#define TRUEATTN_CPU_LAYERS_TILES_INL_H_
#endif

#include <hwy/highway.h>

#include "cpu/simd-inl.h"
#include "formulas/layers/rows.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::HWY_NAMESPACE::bfloat16_bits;
using cpu::HWY_NAMESPACE::for_each_vector;
using cpu::HWY_NAMESPACE::kLanes;
using cpu::HWY_NAMESPACE::load_as;
using cpu::HWY_NAMESPACE::splat;
using cpu::HWY_NAMESPACE::store_as;
using cpu::HWY_NAMESPACE::Tag;
using cpu::HWY_NAMESPACE::Vec;

// Stores two vectors `apart` elements apart. In bfloat16 they share the work of narrowing.
template <class Real, class Stored>
HWY_INLINE void store_apart(Vec<Real> first, Vec<Real> second, Stored* to, i64 apart) {
  if constexpr (hwy::IsSame<Stored, hwy::bfloat16_t>()) {
    const hn::Repartition<int16_t, Tag<Real>> whole;
    const hn::Half<decltype(whole)> half;
    const auto both = hn::OrderedDemote2To(whole, bfloat16_bits(first), bfloat16_bits(second));
    auto* bits = reinterpret_cast<int16_t*>(to);
    if (__builtin_constant_p(apart) && apart == kLanes<Real>) return hn::StoreU(both, whole, bits);
    hn::StoreU(hn::LowerHalf(half, both), half, bits);
    hn::StoreU(hn::UpperHalf(half, both), half, bits + apart);
  } else {
    store_as<Real>(first, to);
    store_as<Real>(second, to + apart);
  }
}

// Elements that follow each other in a tile.
struct Run {
  i64 offset, stride;
  int count;
};

// Elements that fill `slots` slots of a tile, `lanes` of each. A load fills the other lanes too.
struct Block {
  i64 offset, lane_stride, slot_stride;
  int lanes, slots;
  int vectors = 1;  // In a slot: 1 or kWideSlot.
  i64 ahead = 0;    // How far on the block lies that is worth fetching meanwhile.
};

constexpr int kWideSlot = 4;

template <class Real>
struct Tiles {
  static void load(const Array& array, const Run& run, Real* to);
  static void store(const Array& array, const Run& run, const Real* from);
  static void load(const Array& array, const Block& block, Real* to);
  static void store(const Array& array, const Block& block, const Real* from);
};

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
