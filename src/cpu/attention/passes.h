// Passes over whole operands, before and after the kernels proper.
#pragma once

#include <array>

#include "base/context.h"
#include "formulas/attention/problem.h"

namespace trueattn::cpu {

// The sizes of an operand's axes.
struct Extents {
  BatchShape batch;
  std::array<i64, 3> size;

  i64 count() const { return batch.count() * size[0] * size[1] * size[2]; }
  // With 1 wherever `x` broadcasts.
  Extents stored_by(const Operand& x) const;
};

inline Extents query_extents(const Problem& p, int dim) {
  return {p.batch, {p.q_len, p.heads, dim}};
}
inline Extents key_extents(const Problem& p, int dim) {
  return {p.batch, {p.kv_len, p.kv_heads, dim}};
}
inline Extents score_extents(const Problem& p) { return {p.batch, {p.heads, p.q_len, p.kv_len}}; }

// Row-major, with stride 0 on axes of size 1.
Operand take_dense(Workspace& workspace, const Extents& extents, DType type);

// Before `x` is written in full: see advise_huge_pages.
void prepare_to_fill(const Operand& x, const Extents& extents);

// A bias whose keys are not adjacent in memory is copied once, at its own shape, so that tiles can
// read it as vectors.
class AdjacentBias {
 public:
  AdjacentBias(const Problem& p, Workspace& workspace);

  // Returns the problem for the kernels.
  Problem prepare(const Problem& p, const Context& context) const;

 private:
  Operand copy_{};
};

// Each takes sums in float32 or float64 whose last axis is contiguous.
void clear_sums(const Operand& sums, const Extents& extents, const Context& context);
// Adds them up, in row-major order, over the axes on which `to` broadcasts, and rounds once.
void finish_sums(const Operand& sums, const Extents& extents, const Operand& to,
                 const Context& context);

}  // namespace trueattn::cpu
