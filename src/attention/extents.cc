#include "attention/extents.h"

#include <utility>

namespace trueattn {

void set_packing(Operand& x, const Problem& p, std::string_view axes) {
  x.packing = packing_of(p, axes);
  if (x.packing == Packing::kNone) return;
  const char axis = x.packing == Packing::kQueries ? 'T' : 'S';
  // A stride of 0 would say that the sequences share a single token.
  x.batch_stride[kMaxBatchAxes - 1] = axis_size(p, axis) > 1 ? x.stride[axes.find(axis)] : 1;
}

Extents Extents::stored_by(const Operand& x) const {
  Extents own = *this;
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (x.batch_stride[axis] == 0) own.batch.size[axis] = 1;
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (x.stride[axis] == 0) own.size[axis] = 1;
  }
  return own;
}

Operand take_array(Workspace& workspace, DType type, int element_bytes, const Extents& extents,
                   int row_multiple) {
  Extents padded = extents;
  padded.size[2] = round_up(extents.size[2], row_multiple);
  Operand array{workspace.take<char>(padded.count() * element_bytes),
                {},
                {},
                type,
                true,
                extents.count() == 0};
  i64 step = 1;
  const auto next_stride = [&](i64 size) {
    return size > 1 ? std::exchange(step, step * size) : 0;
  };
  for (int axis = 2; axis >= 0; --axis) array.stride[axis] = next_stride(padded.size[axis]);
  for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
    array.batch_stride[axis] = next_stride(padded.batch.size[axis]);
  }
  return array;
}

Operand take_operand(Workspace& workspace, const Problem& p, std::string_view axes, DType type,
                     int element_bytes) {
  Operand array = take_array(workspace, type, element_bytes, extents_of(p, axes));
  set_packing(array, p, axes);
  return array;
}

}  // namespace trueattn
