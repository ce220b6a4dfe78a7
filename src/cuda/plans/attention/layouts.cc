#include "cuda/plans/attention/layouts.h"

#include <cstdint>

namespace trueattn::cuda {

BatchShape own_batch(const Operand& operand, const BatchShape& batch) {
  BatchShape own = batch;
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (operand.batch_stride[axis] == 0) own.size[axis] = 1;
  }
  return own;
}

Extents own_extents(const Operand& operand, Extents extents) {
  for (size_t axis = 0; axis < extents.size(); ++axis) {
    if (operand.stride[axis] == 0) extents[axis] = 1;
  }
  return extents;
}

Operand take_array(Workspace& workspace, DType type, int element_bytes, const BatchShape& batch,
                   Extents extents, int row_multiple) {
  Operand array{};
  array.type = type;
  array.present = true;
  i64 count = 1;
  const auto next_stride = [&](i64 size) {
    const i64 stride = size == 1 ? 0 : count;
    count *= size;
    return stride;
  };
  array.stride[2] = next_stride(round_up(extents[2], row_multiple));
  array.stride[1] = next_stride(extents[1]);
  array.stride[0] = next_stride(extents[0]);
  for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
    array.batch_stride[axis] = next_stride(batch.size[axis]);
  }
  array.data = workspace.take<char>(count * element_bytes);
  return array;
}

bool has_vector_strides(const Operand& operand) {
  i64 others = operand.stride[0] | operand.stride[1];
  for (const i64 stride : operand.batch_stride) others |= stride;
  return operand.stride[2] == 1 && others % piece_elements(operand.type) == 0;
}

bool reads_by_vector(const Operand& operand) {
  return !operand.present ||
         (has_vector_strides(operand) && reinterpret_cast<uintptr_t>(operand.data) % 16 == 0);
}

bool writes_by_vector(const Operand& operand, int columns) {
  return !operand.present ||
         (reads_by_vector(operand) && columns % piece_elements(operand.type) == 0);
}

}  // namespace trueattn::cuda
