// Sums, copies and zeros of arrays that have a problem's batch axes and three more.
#pragma once

#include "cuda/plans/attention/layouts.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

// For a sum whose terms come in several launches. `sums` has the result's shape, with contiguous
// rows of the source's sum type.
struct PartialSums {
  Operand sums{};
  bool first = true, last = true;
};

// Sums `source` over the axes where `result` has stride 0.
void sum_into(const Stream& stream, const Operand& result, const Operand& source,
              const Extents& extents, const PartialSums& partial = {});

// Compiles what a copy of an array of this type takes.
void prepare_copy(const Stream& stream, DType type);

// Does nothing if `result` is absent or empty.
void fill_zeros(const Stream& stream, const Operand& result, const Extents& extents);

}  // namespace trueattn::cuda
