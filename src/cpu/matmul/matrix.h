// Row-major scratch matrices, and each worker's share of the workspace.
#pragma once

#include <algorithm>
#include <vector>

#include "base/context.h"
#include "formulas/attention/problem.h"

namespace trueattn::cpu {

constexpr int kCacheLine = 64;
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

// One `Buffers` for each worker. They are built as Buffers(workspace, arguments...).
template <class Buffers>
class PerWorker {
 public:
  PerWorker() = default;

  template <class... Arguments>
  PerWorker(Workspace& workspace, int workers, const Arguments&... arguments) {
    buffers_.reserve(workers);
    for (int worker = 0; worker < workers; ++worker) buffers_.emplace_back(workspace, arguments...);
  }

  const Buffers& operator[](int worker) const { return buffers_[worker]; }

 private:
  std::vector<Buffers> buffers_;
};

// The workspace that Plan<Real>(p, arguments..., workspace) takes.
template <template <class> class Plan, class... Arguments>
size_t planned_bytes(const Problem& p, const Arguments&... arguments) {
  Workspace counter;
  if (p.q.type == DType::kFloat64) {
    const Plan<double> plan(p, arguments..., counter);
  } else {
    const Plan<float> plan(p, arguments..., counter);
  }
  return counter.bytes();
}

}  // namespace trueattn::cpu
