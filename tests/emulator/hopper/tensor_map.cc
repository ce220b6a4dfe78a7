#include "hopper/tensor_map.h"

#include <cstdint>
#include <cstring>

#include "hopper/addressing.h"

namespace trueattn::emulator {
namespace {

constexpr int kSuccess = 0;
constexpr int kInvalidValue = 1;
constexpr int kNotSupported = 801;

// By CUtensorMapDataType, up to the last that sm_90 has.
constexpr std::array<u8, 13> kElementBytes = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};

bool aligned(const void* address, uintptr_t bytes) {
  return reinterpret_cast<uintptr_t>(address) % bytes == 0;
}

bool within(i64 value, i64 low, i64 high) { return low <= value && value <= high; }

}  // namespace

int encode_tensor_map(void* map, int type, u32 rank, void* data, const u64* size,
                      const u64* stride_bytes, const u32* box, const u32* element_stride,
                      int interleave, int swizzle, int l2_promotion, int fill) {
  if (map == nullptr || !aligned(map, 64) || data == nullptr || !aligned(data, kPieceBytes) ||
      !within(type, 0, kElementBytes.size() - 1) || !within(rank, 1, TensorLayout::kMaxRank) ||
      !within(interleave, 0, 2) || !within(swizzle, 0, 3) || !within(l2_promotion, 0, 3) ||
      !within(fill, 0, 1)) {
    return kInvalidValue;
  }
  if (interleave != 0 || fill != 0) return kNotSupported;

  TensorLayout layout{};
  layout.mark = TensorLayout::kMark;
  layout.rank = static_cast<u8>(rank);
  layout.element_bytes = kElementBytes.at(type);
  layout.swizzle_bytes = static_cast<u8>(swizzle == 0 ? 0 : 16 << swizzle);
  layout.data = static_cast<u8*>(data);
  layout.size.fill(1);
  layout.box.fill(1);
  for (u32 axis = 0; axis < rank; ++axis) {
    const auto stride = static_cast<i64>(axis == 0 ? layout.element_bytes : stride_bytes[axis - 1]);
    if (!within(static_cast<i64>(size[axis]), 1, 1LL << 32) || !within(box[axis], 1, 256) ||
        !within(element_stride[axis], 1, 8)) {
      return kInvalidValue;
    }
    // A stride of 0 is not documented to work, so no plan may rest on it.
    if (axis > 0 && (stride % kPieceBytes != 0 || !within(stride, 1, (1LL << 40) - 1))) {
      return kInvalidValue;
    }
    if (element_stride[axis] != 1) return kNotSupported;
    layout.size.at(axis) = static_cast<i64>(size[axis]);
    layout.stride_bytes.at(axis) = stride;
    layout.box.at(axis) = static_cast<u16>(box[axis]);
  }
  const u32 row_bytes = box[0] * layout.element_bytes;
  if (row_bytes % kPieceBytes != 0) return kInvalidValue;
  if (swizzle != 0 && row_bytes > layout.swizzle_bytes) return kInvalidValue;
  // Valid, but nothing recorded says where such rows go.
  if (swizzle != 0 && row_bytes < layout.swizzle_bytes) return kNotSupported;

  static_assert(sizeof(layout) <= 128);
  std::memcpy(map, &layout, sizeof(layout));
  return kSuccess;
}

std::vector<BoxPiece> TensorLayout::pieces(const std::array<int, kMaxRank>& corner,
                                           u32 shared) const {
  const int rows = box[1] * box[2] * box[3] * box[4];
  const int piece_elements = static_cast<int>(kPieceBytes) / element_bytes;
  std::vector<BoxPiece> result;
  result.reserve(static_cast<size_t>(rows) * box[0] / piece_elements);
  for (int row = 0; row < rows; ++row) {
    bool inside = true;
    i64 offset = 0;
    for (int axis = 1, rest = row; axis < kMaxRank; rest /= box.at(axis++)) {
      const i64 index = i64{corner.at(axis)} + rest % box.at(axis);
      inside = inside && within(index, 0, size.at(axis) - 1);
      offset += index * stride_bytes.at(axis);
    }
    for (i64 x = corner[0]; x < i64{corner[0]} + box[0]; x += piece_elements) {
      const i64 count = inside && x >= 0 ? clamped<i64>(size[0] - x, 0, piece_elements) : 0;
      result.push_back({swizzled(shared, swizzle_bytes),
                        count == 0 ? nullptr : data + offset + x * element_bytes,
                        static_cast<u32>(count * element_bytes)});
      shared += kPieceBytes;
    }
  }
  return result;
}

}  // namespace trueattn::emulator
