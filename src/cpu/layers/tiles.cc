#include <algorithm>
#include <array>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/layers/tiles.cc"
#include <hwy/foreach_target.h>

#include "cpu/layers/tiles-inl.h"
#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using cpu::HWY_NAMESPACE::kLanes;
using cpu::HWY_NAMESPACE::load_as;
using cpu::HWY_NAMESPACE::splat;
using cpu::HWY_NAMESPACE::store_as;
using cpu::HWY_NAMESPACE::Tag;
using cpu::HWY_NAMESPACE::Vec;

HWY_INLINE bool is_index(DType type) { return type == DType::kInt32 || type == DType::kInt64; }

template <class Real>
HWY_INLINE Real load_one(const Array& array, i64 offset) {
  if (!is_index(array.type)) return load_number<Real>(array, offset);
  return bits_as<Real>(
      static_cast<hwy::MakeSigned<Real>>(load_integer(array.data, array.type, offset)));
}

template <class Real>
HWY_INLINE void store_one(const Array& array, i64 offset, Real value) {
  const auto index = bits_as<hwy::MakeSigned<Real>>(value);
  if (array.type == DType::kInt32) {
    static_cast<int*>(array.data)[offset] = static_cast<int>(index);
  } else if (array.type == DType::kInt64) {
    static_cast<i64*>(array.data)[offset] = index;
  } else {
    store_real(array.data, array.type, offset, value);
  }
}

// Calls visit(pointer) if the array's elements convert to Real a vector at a time.
template <class Real, class Visit>
HWY_INLINE bool with_elements(const Array& array, i64 offset, const Visit& visit) {
  if (size_of(array.type) == sizeof(Real)) {
    visit(static_cast<Real*>(array.data) + offset);
    return true;
  }
  if constexpr (sizeof(Real) == 4) {
    if (array.type == DType::kBFloat16) visit(static_cast<hwy::bfloat16_t*>(array.data) + offset);
    if (array.type == DType::kFloat16) visit(static_cast<hwy::float16_t*>(array.data) + offset);
    return size_of(array.type) == 2;
  }
  return false;
}

// Calls step(i) for whole vectors that cover count >= kLanes places. The last may overlap.
template <class Real, class Step>
HWY_INLINE void cover(int count, const Step& step) {
  for (int i = 0; i + kLanes<Real> < count; i += kLanes<Real>) step(i);
  step(count - kLanes<Real>);
}

// One vector from up to kLanes elements that lie `stride` apart.
template <class Real, class Stored>
HWY_INLINE Vec<Real> gather(const Stored* from, i64 stride, int count) {
  std::array<Stored, kLanes<Real>> elements{};
  for (int i = 0; i < count; ++i) std::memcpy(&elements[i], from + i * stride, sizeof(Stored));
  return load_as<Real>(elements.data());
}

template <class Real, class Stored>
HWY_INLINE void scatter(Vec<Real> x, Stored* to, i64 stride, int count) {
  std::array<Stored, kLanes<Real>> elements;
  store_as<Real>(x, elements.data());
  for (int i = 0; i < count; ++i) std::memcpy(to + i * stride, &elements[i], sizeof(Stored));
}

template <class Real>
using Square = std::array<Vec<Real>, kLanes<Real>>;

template <class Real>
HWY_INLINE void transpose(Square<Real>& square) {
  constexpr int kHalf = kLanes<Real> / 2;
#pragma GCC unroll 4
  for (int done = 1; done < kLanes<Real>; done *= 2) {
    Square<Real> next;
#pragma GCC unroll 8
    for (int i = 0; i < kHalf; ++i) {
      next[2 * i] = hn::InterleaveWholeLower(Tag<Real>(), square[i], square[i + kHalf]);
      next[2 * i + 1] = hn::InterleaveWholeUpper(Tag<Real>(), square[i], square[i + kHalf]);
    }
    square = next;
  }
}

template <class Real, class Stored>
HWY_INLINE void load_block(const Stored* from, const Block block, Real* to) {
  constexpr int kN = kLanes<Real>;
  const auto each_slot = [&](const auto& vector_at) HWY_ATTR {
    for (int i = 0; i < block.slots; ++i) {
      store_as<Real>(vector_at(from + i * block.slot_stride), to + i * kN);
    }
  };
  if (block.lane_stride == 1 && block.lanes == kN) {
    each_slot([&](const Stored* at) HWY_ATTR { return load_as<Real>(at); });
  } else if (block.slot_stride == 1 && block.slots >= kN) {
    cover<Real>(block.slots, [&](int first) HWY_ATTR {
      Square<Real> square;
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) {
        square[i] = load_as<Real>(from + lesser(i, block.lanes - 1) * block.lane_stride + first);
      }
      transpose<Real>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) store_as<Real>(square[i], to + (first + i) * kN);
    });
  } else {
    each_slot([&](const Stored* at)
                  HWY_ATTR { return gather<Real>(at, block.lane_stride, block.lanes); });
  }
}

template <class Real, class Stored>
HWY_INLINE void store_block(const Real* from, const Block block, Stored* to) {
  constexpr int kN = kLanes<Real>;
  if (block.lane_stride == 1 && block.lanes == kN) {
    for (int i = 0; i < block.slots; ++i) {
      store_as<Real>(load_as<Real>(from + i * kN), to + i * block.slot_stride);
    }
  } else if (block.slot_stride == 1 && block.slots >= kN) {
    cover<Real>(block.slots, [&](int first) HWY_ATTR {
      Square<Real> square;
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) square[i] = load_as<Real>(from + (first + i) * kN);
      transpose<Real>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) {
        if (i < block.lanes) store_as<Real>(square[i], to + i * block.lane_stride + first);
      }
    });
  } else {
    for (int i = 0; i < block.slots; ++i) {
      scatter<Real>(load_as<Real>(from + i * kN), to + i * block.slot_stride, block.lane_stride,
                    block.lanes);
    }
  }
}

}  // namespace

template <class Real>
void Tiles<Real>::load(const Array& array, const Run& run, Real* to) {
  const auto [offset, stride, count] = run;
  if (count > 0 && stride == 0) {
    std::fill_n(to, count, load_one<Real>(array, offset));
    return;
  }
  const auto vectors = [&, stride = stride, count = count](const auto* from) HWY_ATTR {
    if (stride == 1) {
      cover<Real>(count, [&](int i) HWY_ATTR { store_as<Real>(load_as<Real>(from + i), to + i); });
    } else {
      cover<Real>(count, [&](int i) HWY_ATTR {
        store_as<Real>(gather<Real>(from + i * stride, stride, kLanes<Real>), to + i);
      });
    }
  };
  if (count >= kLanes<Real> && with_elements<Real>(array, offset, vectors)) return;
  for (int i = 0; i < count; ++i) to[i] = load_one<Real>(array, offset + i * stride);
}

template <class Real>
void Tiles<Real>::store(const Array& array, const Run& run, const Real* from) {
  const auto [offset, stride, count] = run;
  const auto vectors = [&, stride = stride, count = count](auto* to) HWY_ATTR {
    if (stride == 1) {
      cover<Real>(count, [&](int i) HWY_ATTR { store_as<Real>(load_as<Real>(from + i), to + i); });
    } else {
      cover<Real>(count, [&](int i) HWY_ATTR {
        scatter<Real>(load_as<Real>(from + i), to + i * stride, stride, kLanes<Real>);
      });
    }
  };
  if (count >= kLanes<Real> && with_elements<Real>(array, offset, vectors)) return;
  for (int i = 0; i < count; ++i) store_one(array, offset + i * stride, from[i]);
}

template <class Real>
void Tiles<Real>::load(const Array& array, const Block& block, Real* to) {
  const auto vectors = [&](const auto* from) HWY_ATTR { load_block(from, block, to); };
  if (block.lane_stride != 0 && with_elements<Real>(array, block.offset, vectors)) return;
  for (int slot = 0; slot < block.slots; ++slot, to += kLanes<Real>) {
    const i64 offset = block.offset + slot * block.slot_stride;
    store_as<Real>(splat(load_one<Real>(array, offset)), to);
    for (int lane = 1; block.lane_stride != 0 && lane < block.lanes; ++lane) {
      to[lane] = load_one<Real>(array, offset + lane * block.lane_stride);
    }
  }
}

template <class Real>
void Tiles<Real>::store(const Array& array, const Block& block, const Real* from) {
  const auto vectors = [&](auto* to) HWY_ATTR { store_block(from, block, to); };
  if (with_elements<Real>(array, block.offset, vectors)) return;
  for (int lane = 0; lane < block.lanes; ++lane) {
    for (int slot = 0; slot < block.slots; ++slot) {
      store_one(array, block.offset + slot * block.slot_stride + lane * block.lane_stride,
                from[slot * kLanes<Real> + lane]);
    }
  }
}

template struct Tiles<float>;
template struct Tiles<double>;

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
