// Questions about operands' strides, and dense arrays in the workspace.
#pragma once

#include <array>

#include "base/context.h"
#include "formulas/attention/problem.h"

namespace trueattn::cuda {

using Extents = std::array<i64, 3>;

inline Extents score_extents(const Problem& p) { return {p.heads, p.q_len, p.kv_len}; }

// The problem's batch, but 1 along the axes where `operand` is the same.
BatchShape own_batch(const Operand& operand, const BatchShape& batch);

// `extents`, but 1 along the axes where `operand` is the same.
Extents own_extents(const Operand& operand, Extents extents);

// A row-major array with stride 0 along axes of size 1, whose rows are padded to a multiple of
// `row_multiple` elements. `type` is only recorded.
Operand take_array(Workspace& workspace, DType type, int element_bytes, const BatchShape& batch,
                   Extents extents, int row_multiple = 1);

inline Operand take_array(Workspace& workspace, DType type, const BatchShape& batch,
                          Extents extents, int row_multiple = 1) {
  return take_array(workspace, type, size_of(type), batch, extents, row_multiple);
}

inline int piece_elements(DType type) { return 16 / size_of(type); }

// Whether its last axis is contiguous and all other strides are multiples of 16 bytes.
bool has_vector_strides(const Operand& operand);

// Whether it is absent, or has such strides and starts on 16 bytes.
bool reads_by_vector(const Operand& operand);

// The same, and rows of `columns` are whole pieces of 16 bytes.
bool writes_by_vector(const Operand& operand, int columns);

}  // namespace trueattn::cuda
