// Passes over whole operands, before and after the kernels proper.
#pragma once

#include "attention/extents.h"

namespace trueattn::cpu {

// Before `x` is written in full: see advise_huge_pages.
void prepare_to_fill(const Operand& x, const Extents& extents);

// A bias whose keys are not adjacent in memory is copied once, at its own shape, so that tiles can
// read it as vectors.
class AdjacentBias {
 public:
  AdjacentBias(const Problem& p, Workspace& workspace);

  // Returns the bias for the kernels.
  Operand prepare(const Problem& p, const Context& context) const;

 private:
  Operand copy_{};
};

// Each takes sums in float32 or float64 whose last axis is contiguous.
void clear_sums(const Operand& sums, const Extents& extents, const Context& context);
// Adds them up, in row-major order, over the axes on which `to` broadcasts, and rounds once.
void finish_sums(const Operand& sums, const Extents& extents, const Operand& to,
                 const Context& context);

}  // namespace trueattn::cpu
