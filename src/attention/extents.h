// The sizes of an operand's axes, and dense arrays in the workspace.
#pragma once

#include <array>
#include <string_view>

#include "base/context.h"
#include "formulas/attention/problem.h"

namespace trueattn {

// The size of an axis of the operand table.
inline i64 axis_size(const Problem& p, char axis) {
  switch (axis) {
    case 'T':
      return p.q_tokens;
    case 't':
      return p.q_len;
    case 'S':
      return p.kv_tokens;
    case 's':
      return p.kv_len;
    case 'M':
      return p.batch.sequences() + 1;
    case 'P':
      return p.pages.per_entry;
    case 'Y':  // With the next, in place of S in paged keys and values.
      return p.pages.count;
    case 'Z':
      return p.pages.size;
    case 'H':
    case 'h':
      return p.heads;
    case 'G':
    case 'g':
      return p.kv_heads;
    case 'D':
      return p.dim;
    case 'E':
      return p.v_dim;
    case 'R':
      return p.functions.table_length[0];
    case 'I':
      return p.functions.table_length[1];
    case 'F':
      return p.functions.table_length[2];
    default:
      return axis - '0';
  }
}

// Of an operand with these axes of the operand table.
inline Packing packing_of(const Problem& p, std::string_view axes) {
  if (p.packed && axes.find('T') != axes.npos) return Packing::kQueries;
  return p.packs_keys() && axes.find('S') != axes.npos ? Packing::kKeys : Packing::kNone;
}

// Makes `x`, which has no axis for the sequences, a packed operand if its axes call for that.
void set_packing(Operand& x, const Problem& p, std::string_view axes);

struct Extents {
  BatchShape batch;
  std::array<i64, 3> size;

  i64 count() const { return batch.count() * size[0] * size[1] * size[2]; }
  // With 1 wherever `x` broadcasts.
  Extents stored_by(const Operand& x) const;
};

// `axes` are as in the operand table. Absent ones come last, with size 1. A packed operand's
// batch is that of the packs.
inline Extents extents_of(const Problem& p, std::string_view axes) {
  Extents extents{packing_of(p, axes) == Packing::kNone ? p.batch : p.batch.packs(), {1, 1, 1}};
  for (size_t axis = 0; axis < axes.size(); ++axis) extents.size[axis] = axis_size(p, axes[axis]);
  return extents;
}

inline bool has_pairs(const Problem& p) {
  return p.batch.count() > 0 && p.q_len > 0 && p.q_tokens > 0 && p.kv_len > 0 && p.kv_tokens > 0;
}

inline Extents score_extents(const Problem& p) { return extents_of(p, "hts"); }

// The batch, with 1 wherever `x` broadcasts.
inline BatchShape stored_batch(const Operand& x, const BatchShape& batch) {
  return Extents{batch, {}}.stored_by(x).batch;
}

// A row-major array with stride 0 on axes of size 1, whose rows are padded to a multiple of
// `row_multiple` elements. `type` is only recorded.
Operand take_array(Workspace& workspace, DType type, int element_bytes, const Extents& extents,
                   int row_multiple = 1);

inline Operand take_array(Workspace& workspace, DType type, const Extents& extents,
                          int row_multiple = 1) {
  return take_array(workspace, type, size_of(type), extents, row_multiple);
}

// The same for an array that is laid out like an operand with these axes, packed or not.
Operand take_operand(Workspace& workspace, const Problem& p, std::string_view axes, DType type,
                     int element_bytes);

}  // namespace trueattn
