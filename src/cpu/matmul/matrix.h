// Row-major scratch matrices.
#pragma once

#include <algorithm>

#include "base/context.h"
#include "cpu/line.h"

namespace trueattn::cpu {

constexpr int kMaxLanes = 16;  // Of floats, in any instruction set.
constexpr int kMaxGrain = 2 * kMaxLanes;

template <class Real>
struct Matrix {
  Real* data = nullptr;
  i64 stride = 0;

  Real* operator[](i64 row) const { return data + row * stride; }
  Matrix from(i64 row, i64 column = 0) const { return {(*this)[row] + column, stride}; }
  void clear(i64 rows) const { std::fill_n(data, rows * stride, Real{0}); }
};

// Rows hold whole vectors of any width, and an odd number of cache lines, so that a column spreads
// over all sets of the cache.
template <class Real>
Matrix<Real> take_matrix(Workspace& workspace, i64 rows, int columns) {
  constexpr i64 kPerLine = kCacheLine / sizeof(Real);
  const i64 stride = (ceil_div(columns, kPerLine) | 1) * kPerLine;
  return {workspace.take<Real>(rows * stride), stride};
}

}  // namespace trueattn::cpu
