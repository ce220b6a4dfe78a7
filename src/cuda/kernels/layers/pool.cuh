// The window shape on a GPU: a thread fills one element of the destination.
#pragma once

#include "cuda/kernels/layers/launch.h"
#include "cuda/kernels/layers/numbers.cuh"

namespace trueattn::layers::gpu {

#include "formulas/layers/pool.inl"

template <DType Type>
struct Plane {
  using V = typename RealOf<Type>::type;
  static constexpr int kGroups = 1;
  static constexpr int kSpan = 1;
  static constexpr int kLine = 1024;

  // Reads an element when it is asked for.
  struct Line {
    const void* data;
    i64 offset, stride;
    DType type;

    TRUEATTN_DEVICE Slot<V, 1> operator[](int i) const {
      if (type == Type) return {{load_element<Type, V>(data, offset + i * stride)}};
      return {{index_bits<V>(static_cast<int>(load_integer(data, type, offset + i * stride)))}};
    }
  };

  TRUEATTN_DEVICE static int length(Range /*span*/) { return 1; }

  TRUEATTN_DEVICE void read(const Array& array, int z, int y, Range range, Line& line) const {
    line = {array.data, p.offset(array, plane, z, y, range.begin), p.x_stride(array),
            &array == &p.source ? Type : array.type};
  }

  TRUEATTN_DEVICE void write(const Array& array, int z, int y, Range range,
                             const Slot<V, 1>* slots) const {
    const V value = slots[0][0];
    const i64 offset = p.offset(array, plane, z, y, range.begin);
    if (&array == &p.destination) {
      store_element<Type>(array.data, offset, value);
    } else if (array.type == DType::kInt32) {
      ptx::store_global(static_cast<int*>(array.data) + offset, index_in(value));
    } else {
      ptx::store_global(static_cast<i64*>(array.data) + offset, i64{index_in(value)});
    }
  }

  const PoolProblem& p;
  i64 plane;
};

}  // namespace trueattn::layers::gpu

namespace trueattn::cuda {

template <class Settings>
TRUEATTN_DEVICE void layer_pool(const PoolLaunch& launch) {
  namespace gpu = layers::gpu;
  const layers::PoolProblem& p = launch.problem;
  layers::Digits digits{i64{ptx::block_index()} * kLayerThreads + ptx::thread_index()};
  if (digits.rest >= launch.elements) return;
  const i64 inner_plane = digits.take(launch.inner_planes);
  const int x = static_cast<int>(digits.take(p.extent(p.x)));
  const int y = static_cast<int>(digits.take(p.extent(p.y)));
  const int z = static_cast<int>(digits.take(p.extent(p.z)));
  using Plane = gpu::Plane<Settings::kType>;
  const Plane plane{p, digits.rest * launch.inner_planes + inner_plane};
  if constexpr (Settings::kBackward) {
    if (p.maximum) gpu::PoolBackward<true, Plane>(p, plane).run(z, y, {x, x + 1});
    if (!p.maximum) gpu::PoolBackward<false, Plane>(p, plane).run(z, y, {x, x + 1});
  } else {
    if (p.maximum) gpu::PoolForward<true, Plane>(p, plane).run(z, y, {x, x + 1});
    if (!p.maximum) gpu::PoolForward<false, Plane>(p, plane).run(z, y, {x, x + 1});
  }
}

}  // namespace trueattn::cuda
