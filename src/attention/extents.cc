#include "attention/extents.h"

#include <utility>

namespace trueattn {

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

}  // namespace trueattn
