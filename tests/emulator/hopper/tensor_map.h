// The emulator's tensor maps.
#pragma once

#include <array>
#include <vector>

#include "formulas/scalar.h"

namespace trueattn::emulator {

// cuTensorMapEncodeTiled, with the checks that cuda.h documents.
int encode_tensor_map(void* map, int type, u32 rank, void* data, const u64* size,
                      const u64* stride_bytes, const u32* box, const u32* element_stride,
                      int interleave, int swizzle, int l2_promotion, int fill);

// 16 bytes of a box.
struct BoxPiece {
  u32 shared;
  u8* global;
  u32 bytes_inside;  // Those that lie within the tensor, from the piece's start.
};

// What the 128 opaque bytes hold.
struct TensorLayout {
  static constexpr int kMaxRank = 5;
  static constexpr u32 kMark = 0x54'4d'41'50;

  u32 mark;
  u8 rank, element_bytes, swizzle_bytes;
  u8* data;
  std::array<i64, kMaxRank> size, stride_bytes;
  std::array<u16, kMaxRank> box;

  // The box at `corner`, laid out from the address `shared`.
  std::vector<BoxPiece> pieces(const std::array<int, kMaxRank>& corner, u32 shared) const;
};

}  // namespace trueattn::emulator
