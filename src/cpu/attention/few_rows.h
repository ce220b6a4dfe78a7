// What the products of decoding work on. With few rows, packing the keys would cost more than the
// products, so those read them in place.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/matmul/matrix.h"

namespace trueattn::cpu {

constexpr int kFewRows = 8;

// Whether lines are contiguous and hold whole vectors.
inline bool can_read_in_place(const Problem& p, int lanes) {
  const int grain = greater(lanes, 16 / size_of(p.k.type));
  return p.k.stride[2] == 1 && p.v.stride[2] == 1 && p.dim % grain == 0 && p.v_dim % grain == 0;
}

// A tile's keys in k or v, for the first unit of a bundle.
struct KeyStream {
  const Unit& unit;
  const Operand& x;
  i64 page_stride;
  int first, count;
};

template <class Real>
struct FewRowsTile {
  // The product reads `keys`, and meanwhile starts to fetch `next`.
  KeyStream keys, next;
  int rows;                          // Of each unit.
  std::span<const Columns> columns;  // By unit.
  Matrix<Real> left, result;         // By unit and row.
  Real* staging;                     // For two vectors' worth of lines.
};

}  // namespace trueattn::cpu
