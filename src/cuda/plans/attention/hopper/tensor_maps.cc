#include "cuda/plans/attention/hopper/tensor_maps.h"

#include <climits>
#include <cstdint>
#include <numeric>

#include "cuda/kernels/attention/hopper/layout.h"

namespace trueattn::cuda::hopper {
namespace {

constexpr i64 kAlignment = 16;
constexpr i64 kStrideLimit = i64{1} << 40;

}  // namespace

std::optional<MappedOperand> MappedOperand::of_tokens(Operand operand, const BatchShape& batch,
                                                      int rows, int heads, int columns) {
  if (operand.packing != Packing::kNone) operand.batch_stride[kMaxBatchAxes - 1] = 0;
  return of(operand, batch, {columns, operand.stride[2]}, {rows, operand.stride[0]},
            {heads, operand.stride[1]});
}

std::optional<MappedOperand> MappedOperand::of_scores(const Operand& operand,
                                                      const BatchShape& batch, int heads, int rows,
                                                      int columns) {
  return of(operand, batch, {columns, operand.stride[2]},
            {operand.stride[1] == 0 ? 1 : rows, operand.stride[1]}, {heads, operand.stride[0]});
}

std::optional<MappedOperand> MappedOperand::of(const Operand& operand, const BatchShape& batch,
                                               Axis columns, Axis rows, Axis heads) {
  if (reinterpret_cast<uintptr_t>(operand.data) % kAlignment != 0) return std::nullopt;
  if (columns.size > 1 && columns.stride != 1) return std::nullopt;
  if (rows.size > 1 && rows.stride == 0) return std::nullopt;

  MappedOperand mapped;
  mapped.steps_.head = heads.stride == 0 ? 0 : 1;
  Axis entries{1, 0};
  for (const i64 stride : operand.batch_stride) {
    if (stride < 0) return std::nullopt;
    entries.stride = std::gcd(entries.stride, stride);
  }
  for (int axis = 0; axis < kMaxBatchAxes && entries.stride != 0; ++axis) {
    const i64 step = operand.batch_stride[axis] / entries.stride;
    entries.size += step * (batch.size[axis] - 1);
    if (step > INT_MAX || entries.size > INT_MAX) return std::nullopt;
    mapped.steps_.entry[axis] = static_cast<int>(step);
  }

  TensorMapLayout& layout = mapped.layout_;
  layout.data = operand.data;
  layout.type = operand.type;
  layout.size[layout.rank++] = columns.size;
  const i64 element = size_of(operand.type);
  // The driver is not known to take a stride of 0. Such an axis gets size 1, and a stride as if it
  // followed the one before it.
  i64 extent = round_up(columns.size * element, kAlignment);
  for (const Axis axis : {rows, heads, entries}) {
    const bool single = axis.stride == 0;
    const i64 stride = single ? extent : axis.stride * element;
    if (stride < 0 || stride >= kStrideLimit || stride % kAlignment != 0) return std::nullopt;
    layout.size[layout.rank] = single ? 1 : axis.size;
    layout.stride_bytes[layout.rank++] = stride;
    if (!single) extent = axis.size < kStrideLimit / stride ? stride * axis.size : stride;
  }
  return mapped;
}

TensorMap MappedOperand::encode(const Stream& stream, int tile_rows, int tile_columns) const {
  TensorMapLayout layout = layout_;
  const int panel = panel_columns(tile_columns, size_of(layout.type));
  layout.box = {panel, tile_rows, 1, 1};
  layout.swizzle_bytes = panel * size_of(layout.type);
  return stream.encode_tensor_map(layout);
}

}  // namespace trueattn::cuda::hopper
