// Each worker's share of the workspace, and the size of the whole.
#pragma once

#include <vector>

#include "cpu/matmul/matrix.h"
#include "formulas/attention/problem.h"

namespace trueattn::cpu {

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
