#include <algorithm>
#include <array>
#include <cstring>

#include "cpu/line.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/layers/tiles.cc"
#include <hwy/foreach_target.h>

#include "cpu/layers/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {
namespace {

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
    store_number(array, offset, value);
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

template <class Real, class From, class To>
HWY_INLINE void convert_pair(const From* from, To* to) {
  store_apart<Real>(load_as<Real>(from), load_as<Real>(from + kLanes<Real>), to, kLanes<Real>);
}

template <class Real, class From, class To>
HWY_INLINE void convert_run(const From* from, int count, To* to) {
  constexpr i64 kN = kLanes<Real>;
  i64 i = 0;
  for (; i + 4 * kN <= count; i += 4 * kN) {
    convert_pair<Real>(from + i, to + i);
    convert_pair<Real>(from + i + 2 * kN, to + i + 2 * kN);
  }
  for (; i < count; i += kN) {
    const i64 last = lesser<i64>(i, count - kN);
    store_as<Real>(load_as<Real>(from + last), to + last);
  }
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

// These two move one vector of each slot.
template <class Real, class Stored>
HWY_INLINE void load_block(const Stored* from, const Block block, Real* to) {
  constexpr int kN = kLanes<Real>;
  const i64 pitch = i64{block.vectors} * kN;
  if (block.lane_stride == 1 && block.lanes == kN) {
#pragma GCC unroll 4
    for (i64 i = 0; i < block.slots; ++i) {
      store_as<Real>(load_as<Real>(from + i * block.slot_stride), to + i * pitch);
    }
  } else if (block.slot_stride == 1 && block.slots >= kN) {
    for_each_vector<Real>(block.slots, [&](int first) HWY_ATTR {
      Square<Real> square;
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) {
        square[i] = load_as<Real>(from + lesser(i, block.lanes - 1) * block.lane_stride + first);
      }
      transpose<Real>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) store_as<Real>(square[i], to + (first + i) * pitch);
    });
  } else {
    for (i64 i = 0; i < block.slots; ++i) {
      store_as<Real>(gather<Real>(from + i * block.slot_stride, block.lane_stride, block.lanes),
                     to + i * pitch);
    }
  }
}

template <class Real, class Stored>
HWY_INLINE void store_block(const Real* from, const Block block, Stored* to) {
  constexpr int kN = kLanes<Real>;
  const i64 pitch = i64{block.vectors} * kN;
  const auto slot = [&](i64 i) HWY_ATTR { return load_as<Real>(from + i * pitch); };
  if (block.lane_stride == 1 && block.lanes == kN) {
    i64 i = 0;
    for (; i + 1 < block.slots; i += 2) {
      store_apart<Real>(slot(i), slot(i + 1), to + i * block.slot_stride, block.slot_stride);
    }
    if (i < block.slots) store_as<Real>(slot(i), to + i * block.slot_stride);
  } else if (block.slot_stride == 1 && block.slots >= kN) {
    for_each_vector<Real>(block.slots, [&](int first) HWY_ATTR {
      Square<Real> square;
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) square[i] = slot(first + i);
      transpose<Real>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kN; ++i) {
        if (i < block.lanes) store_as<Real>(square[i], to + i * block.lane_stride + first);
      }
    });
  } else {
    for (i64 i = 0; i < block.slots; ++i) {
      scatter<Real>(slot(i), to + i * block.slot_stride, block.lane_stride, block.lanes);
    }
  }
}

// Moves wide slots whose lanes are all there, and contiguous in the array, where they start at
// `first`.
template <class Real, class From, class To, class Stored>
HWY_INLINE void convert_slots(const From* from, i64 from_pitch, To* to, i64 to_pitch,
                              const Stored* first, const Block block) {
  for (int slot = 0; slot < block.slots; ++slot, from += from_pitch, to += to_pitch) {
    const Stored* const later = first + block.ahead + slot * block.slot_stride;
    for (int i = 0; i < kWideSlot * kLanes<Real>; i += cpu::kCacheLine / sizeof(Stored))
      __builtin_prefetch(later + i, 0, 2);
    convert_pair<Real>(from, to);
    convert_pair<Real>(from + 2 * kLanes<Real>, to + 2 * kLanes<Real>);
  }
}

template <class Real>
HWY_INLINE bool has_whole_wide_slots(const Block& block) {
  return block.lane_stride == 1 && block.lanes == kWideSlot * kLanes<Real>;
}

// The block of one vector of each slot. Past the last lane it repeats that lane.
template <class Real>
HWY_INLINE Block narrowed(Block block, int vector) {
  const int first = lesser(vector * kLanes<Real>, block.lanes - 1);
  block.offset += first * block.lane_stride;
  block.lanes = lesser(block.lanes - first, kLanes<Real>);
  return block;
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
      convert_run<Real>(from, count, to);
    } else {
      for_each_vector<Real>(count, [&](int i) HWY_ATTR {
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
      convert_run<Real>(from, count, to);
    } else {
      for_each_vector<Real>(count, [&](int i) HWY_ATTR {
        scatter<Real>(load_as<Real>(from + i), to + i * stride, stride, kLanes<Real>);
      });
    }
  };
  if (count >= kLanes<Real> && with_elements<Real>(array, offset, vectors)) return;
  for (int i = 0; i < count; ++i) store_one(array, offset + i * stride, from[i]);
}

template <class Real>
void Tiles<Real>::load(const Array& array, const Block& whole, Real* to) {
  const i64 pitch = i64{whole.vectors} * kLanes<Real>;
  const auto wide = [&](const auto* from) HWY_ATTR {
    convert_slots<Real>(from, whole.slot_stride, to, pitch, from, whole);
  };
  if (has_whole_wide_slots<Real>(whole) && with_elements<Real>(array, whole.offset, wide)) return;
  for (int vector = 0; vector < whole.vectors; ++vector, to += kLanes<Real>) {
    const Block block = narrowed<Real>(whole, vector);
    const auto vectors = [&](const auto* from) HWY_ATTR { load_block(from, block, to); };
    if (block.lane_stride != 0 && with_elements<Real>(array, block.offset, vectors)) continue;
    for (int slot = 0; slot < block.slots; ++slot) {
      const i64 offset = block.offset + slot * block.slot_stride;
      store_as<Real>(splat(load_one<Real>(array, offset)), to + slot * pitch);
      for (int lane = 1; block.lane_stride != 0 && lane < block.lanes; ++lane) {
        to[slot * pitch + lane] = load_one<Real>(array, offset + lane * block.lane_stride);
      }
    }
  }
}

template <class Real>
void Tiles<Real>::store(const Array& array, const Block& whole, const Real* from) {
  const i64 pitch = i64{whole.vectors} * kLanes<Real>;
  const auto wide = [&](auto* to) HWY_ATTR {
    convert_slots<Real>(from, pitch, to, whole.slot_stride, to, whole);
  };
  if (has_whole_wide_slots<Real>(whole) && with_elements<Real>(array, whole.offset, wide)) return;
  for (int vector = 0; vector * kLanes<Real> < whole.lanes; ++vector, from += kLanes<Real>) {
    const Block block = narrowed<Real>(whole, vector);
    const auto vectors = [&](auto* to) HWY_ATTR { store_block(from, block, to); };
    if (with_elements<Real>(array, block.offset, vectors)) continue;
    for (int lane = 0; lane < block.lanes; ++lane) {
      for (int slot = 0; slot < block.slots; ++slot) {
        store_one(array, block.offset + slot * block.slot_stride + lane * block.lane_stride,
                  from[slot * pitch + lane]);
      }
    }
  }
}

template struct Tiles<float>;
template struct Tiles<double>;

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
