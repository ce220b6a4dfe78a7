// Runs of elements in global memory, moved by vector if their place allows and else one by one.
#pragma once

#include "cuda/kernels/tiles/fragment.cuh"

namespace trueattn::cuda {

constexpr int kPieceBytes = 16;

template <DType Type>
constexpr int kPieceElements = kPieceBytes / size_of(Type);

template <DType Type>
using Piece = Packed<StoredOf<Type>, kPieceElements<Type>>;

TRUEATTN_DEVICE bool is_contiguous_piece(const void* address, i64 stride) {
  return stride == 1 && bits_as<u64>(address) % kPieceBytes == 0;
}

// Reads `count` elements at most, and fills up with zeros.
template <DType Type>
TRUEATTN_DEVICE Piece<Type> gather_piece(const StoredOf<Type>* from, i64 stride, int count) {
  Piece<Type> piece;
  repeat<kPieceElements<Type>>([&](int i) {
    piece[i] = i < count ? ptx::load_global<StoredOf<Type>>(from + i * stride) : 0;
  });
  return piece;
}

template <DType Type>
TRUEATTN_DEVICE Piece<Type> load_piece(const StoredOf<Type>* from, i64 stride, int count) {
  if (count >= kPieceElements<Type> && is_contiguous_piece(from, stride)) {
    return ptx::load_global<Piece<Type>>(from);
  }
  return gather_piece<Type>(from, stride, count);
}

// Rounds and writes the first `count` of N values.
template <DType Type, class Real, int N>
TRUEATTN_DEVICE void store_elements(StoredOf<Type>* to, i64 stride, int count,
                                    const Real (&values)[N]) {
  constexpr int kWidth = lesser(N, kPieceElements<Type>);
  repeat<N / kWidth>([&](int n) {
    Packed<StoredOf<Type>, kWidth> piece;
    repeat<kWidth>(
        [&](int i) { piece[i] = narrow<Type>(static_cast<RealOf<Type>>(values[n * kWidth + i])); });
    if (count >= N && is_contiguous_piece(to, stride)) {
      ptx::store_global(to + n * kWidth, piece);
      return;
    }
    repeat<kWidth>([&](int i) {
      if (n * kWidth + i < count) ptx::store_global(to + (n * kWidth + i) * stride, piece[i]);
    });
  });
}

}  // namespace trueattn::cuda
