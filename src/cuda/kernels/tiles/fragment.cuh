// A warp's part of a matrix in registers, laid out like the accumulators of mma.sync and wgmma.
#pragma once

#include "cuda/kernels/ptx.cuh"

namespace trueattn::cuda {

// How an element is stored, and the type of its sums.
template <DType Type>
struct ElementTraits {
  using Stored = u16;
  using Real = float;
};
template <>
struct ElementTraits<DType::kFloat32> {
  using Stored = float;
  using Real = float;
};
template <>
struct ElementTraits<DType::kFloat64> {
  using Stored = double;
  using Real = double;
};

template <DType Type>
using StoredOf = typename ElementTraits<Type>::Stored;
template <DType Type>
using RealOf = typename ElementTraits<Type>::Real;

template <DType Type>
TRUEATTN_DEVICE RealOf<Type> widen(StoredOf<Type> x) {
  if constexpr (size_of(Type) == 2) {
    return ptx::unpack_low<Type>(x);
  } else {
    return x;
  }
}

template <DType Type>
TRUEATTN_DEVICE StoredOf<Type> narrow(RealOf<Type> x) {
  if constexpr (size_of(Type) == 2) {
    return static_cast<u16>(ptx::pack<Type>(x, 0));
  } else {
    return x;
  }
}

template <class Real>
TRUEATTN_DEVICE Real infinity() {
  return static_cast<Real>(bits_as<float>(0x7f800000U));
}

// An unrolled loop, whose index may therefore select registers.
template <int Count, class Body>
TRUEATTN_DEVICE void repeat(Body body) {
#pragma unroll
  for (int i = 0; i < Count; ++i) body(i);
}

// A thread holds the elements where its row slots cross its column slots. In a fragment of scores
// the rows are queries and the columns keys, or the reverse if it is Transposed.
template <class RealType, int Rows, int Columns, bool Transposed = false>
struct Fragment {
  using Real = RealType;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr int kRowSlots = Rows / 8, kColumnSlots = Columns / 4;
  static constexpr int kQuerySlots = Transposed ? kColumnSlots : kRowSlots;
  static constexpr int kKeySlots = Transposed ? kRowSlots : kColumnSlots;
  static constexpr int kKeys = Transposed ? Rows : Columns;
  static constexpr bool kTransposed = Transposed;
  template <int Count>
  using WithColumns = Fragment<Real, Rows, Count, Transposed>;

  Real tile[Rows / 16][Columns / 8][4];

  TRUEATTN_DEVICE Real& at(int r, int c) { return tile[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  TRUEATTN_DEVICE Real at(int r, int c) const { return tile[r / 2][c / 2][r % 2 * 2 + c % 2]; }
  TRUEATTN_DEVICE Real& pair(int q, int k) { return Transposed ? at(k, q) : at(q, k); }
  TRUEATTN_DEVICE Real pair(int q, int k) const { return Transposed ? at(k, q) : at(q, k); }

  // A slot's place in the fragment is the sum of the lane's part and the slot's own, a constant.
  TRUEATTN_DEVICE static int lane_row() { return ptx::lane_index() / 4; }
  TRUEATTN_DEVICE static int lane_column() { return ptx::lane_index() % 4 * 2; }
  TRUEATTN_DEVICE static int lane_key() { return Transposed ? lane_row() : lane_column(); }
  TRUEATTN_DEVICE static constexpr int row_step(int r) { return r * 8; }
  TRUEATTN_DEVICE static constexpr int column_step(int c) { return c / 2 * 8 + c % 2; }
  TRUEATTN_DEVICE static constexpr int key_step(int k) {
    return Transposed ? row_step(k) : column_step(k);
  }

  TRUEATTN_DEVICE static int row(int r) { return lane_row() + row_step(r); }
  TRUEATTN_DEVICE static int column(int c) { return lane_column() + column_step(c); }
  TRUEATTN_DEVICE static int query(int q) { return Transposed ? column(q) : row(q); }
  TRUEATTN_DEVICE static int key(int k) { return lane_key() + key_step(k); }

  // body(query slot, key slot)
  template <class Body>
  TRUEATTN_DEVICE static void for_pairs(Body body) {
    repeat<kQuerySlots>([&](int q) { repeat<kKeySlots>([&](int k) { body(q, k); }); });
  }

  // Replaces each element x by map(x, row slot).
  template <class Map>
  TRUEATTN_DEVICE void transform(Map map) {
    repeat<kRowSlots>(
        [&](int r) { repeat<kColumnSlots>([&](int c) { at(r, c) = map(at(r, c), r); }); });
  }

  TRUEATTN_DEVICE void clear() {
    repeat<kRowSlots>([&](int r) { repeat<kColumnSlots>([&](int c) { at(r, c) = 0; }); });
  }

  // The thread's two elements of row slot r in the n-th group of eight columns.
  template <DType Type>
  TRUEATTN_DEVICE u32 packed(int r, int n) const {
    return ptx::pack<Type>(at(r, 2 * n), at(r, 2 * n + 1));
  }
};

}  // namespace trueattn::cuda
