// The CPU kernels of the layers, for the active instruction set.
#pragma once

#include "layers/backend.h"

namespace trueattn::layers {

constexpr int kTileBytes = 16384;

// Neighbours on the fastest of some axes, which share a vector: rows, or planes.
struct LaneGroup {
  i64 first;
  int lanes;
};

class LaneGroups {
 public:
  LaneGroups(const Axes& axes, int lanes)
      : inner_(axes.size[0]),
        per_inner_(ceil_div(inner_, lanes)),
        count_(axes.count / inner_ * per_inner_),
        lanes_(lanes) {}

  i64 count() const { return count_; }

  LaneGroup operator[](i64 group) const {
    const i64 outer = group < per_inner_ ? 0 : group / per_inner_;
    const i64 start = (group - outer * per_inner_) * lanes_;
    return {outer * inner_ + start, static_cast<int>(lesser<i64>(lanes_, inner_ - start))};
  }

 private:
  i64 inner_, per_inner_, count_;
  int lanes_;
};

void run_rows_on_cpu(const RowProblem& problem, Phase phase, const Context& context);
void run_pool_on_cpu(const PoolProblem& problem, const Context& context);

}  // namespace trueattn::layers
