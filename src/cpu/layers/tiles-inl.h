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

#include "common/layers/rows.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {

// Elements that follow each other in a tile.
struct Run {
  i64 offset, stride;
  int count;
};

// Elements that fill `slots` vectors of a tile, `lanes` of each. A load fills the other lanes too.
struct Block {
  i64 offset, lane_stride, slot_stride;
  int lanes, slots;
};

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
