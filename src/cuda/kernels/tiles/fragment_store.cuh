// Writes fragments to global memory, straight from registers.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"

namespace trueattn::cuda {

// The four lanes of a row hold two columns of each group of eight. Afterwards a lane holds 2 * N
// neighbouring columns, so that the row's store fills whole sectors; returns the first.
template <int N>
TRUEATTN_DEVICE int gather_neighbours(Packed<u32, N>& words) {
  const int lane = ptx::lane_index() % 4;
  const auto exchange = [&](int bit, u32& low, u32& high) {
    const bool upper = (lane & bit) != 0;
    const u32 received = ptx::shuffle_xor(upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
  exchange(1, words[0], words[1]);
  if constexpr (N == 2) {
    return lane % 2 * 8 + lane / 2 * 4;
  } else {
    exchange(1, words[2], words[3]);
    exchange(2, words[0], words[2]);
    exchange(2, words[1], words[3]);
    return lane * 8;
  }
}

// Stores the first `columns` of each row at row_address(row slot), unless that is null. With
// Vectors, rows are contiguous, start on 16 bytes, and are written up to a multiple of 16 bytes.
// All lanes must call it.
template <DType Type, bool Vectors, class F, class RowAddress>
TRUEATTN_DEVICE void store_fragment(const F& from, RowAddress row_address, int columns,
                                    i64 column_stride = 1) {
  using Stored = StoredOf<Type>;
  repeat<F::kRowSlots>([&](int r) {
    auto* const row = static_cast<Stored*>(static_cast<void*>(row_address(r)));
    const int end = row == nullptr ? 0 : columns;
    if constexpr (!Vectors) {
      repeat<F::kColumnSlots>([&](int c) {
        if (F::column(c) >= end) return;
        ptx::store_global(row + F::column(c) * column_stride, narrow<Type>(from.at(r, c)));
      });
    } else if constexpr (sizeof(Stored) == 2) {
      constexpr int kWords = F::kColumns % 32 == 0 ? 4 : 2;
      repeat<F::kColumns / 8 / kWords>([&](int group) {
        Packed<u32, kWords> words;
        repeat<kWords>(
            [&](int i) { words[i] = from.template packed<Type>(r, group * kWords + i); });
        const int column = gather_neighbours(words) + group * kWords * 8;
        if (column < end) ptx::store_global(row + column, words);
      });
    } else {
      repeat<F::kColumns / 8>([&](int n) {
        const Packed<Stored, 2> two{{from.at(r, 2 * n), from.at(r, 2 * n + 1)}};
        if (F::column(2 * n) < end) ptx::store_global(row + F::column(2 * n), two);
      });
    }
  });
}

// What rounding to Type takes from x. Zero where that is not finite, as x may round to infinity.
template <DType Type>
TRUEATTN_DEVICE RealOf<Type> rounding_residue(RealOf<Type> x) {
  const RealOf<Type> residue = x - widen<Type>(narrow<Type>(x));
  return ptx::abs(residue) < infinity<RealOf<Type>>() ? residue : 0;
}

}  // namespace trueattn::cuda
