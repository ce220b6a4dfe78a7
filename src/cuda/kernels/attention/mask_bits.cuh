// A boolean mask as words of 32 keys, in which bit i stands for the i-th.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// Slow but small, for use in a main loop.
TRUEATTN_DEVICE u32 gather_mask(const u8* bytes, i64 stride, int count) {
  u32 bits = 0;
#pragma unroll 1
  for (int i = count - 1; i >= 0; --i) {
    bits = bits << 1 | (ptx::load_read_only<u8>(bytes + i * stride) != 0 ? 1 : 0);
  }
  return bits;
}

TRUEATTN_DEVICE u32 pack_mask(const u8* bytes, i64 stride, int count) {
  if (count < 32) return gather_mask(bytes, stride, count);
  u32 bits = 0;
  if (!is_contiguous_piece(bytes, stride)) {
    repeat<32>(
        [&](int i) { bits |= (ptx::load_read_only<u8>(bytes + i * stride) != 0 ? 1U : 0U) << i; });
    return bits;
  }
  repeat<2>([&](int half) {
    const auto piece = ptx::load_read_only<Packed<u32, 4>>(bytes + half * kPieceBytes);
    repeat<4>([&](int i) {
      // The top bit of each byte says whether it is not zero; the product lines the four up.
      const u32 tops = (((piece[i] & 0x7f7f7f7fU) + 0x7f7f7f7fU) | piece[i]) & 0x80808080U;
      bits |= (tops >> 7) * 0x10204080U >> 28 << (half * 16 + i * 4);
    });
  });
  return bits;
}

// The mask of one batch entry.
class MaskBits {
 public:
  MaskBits() = default;
  TRUEATTN_DEVICE MaskBits(const Problem& p, const TileSummaries& summaries, const BatchIndex& b)
      : entry_(summaries.mask_bits.present
                   ? static_cast<const void*>(element<u32>(summaries.mask_bits, b))
                   : element<u8>(p.mask, b)) {}

  // A query past the end is like the last.
  TRUEATTN_DEVICE u32 get(const Problem& p, const TileSummaries& summaries, int head, int query,
                          int word) const {
    const int row = lesser(query, p.q_len - 1);
    if (summaries.mask_bits.present) {
      const i64* stride = summaries.mask_bits.stride;
      return ptx::load_read_only<u32>(static_cast<const u32*>(entry_) + head * stride[0] +
                                      row * stride[1] + word * stride[2]);
    }
    const i64* stride = p.mask.stride;
    const int key = word * 32;
    return gather_mask(
        static_cast<const u8*>(entry_) + head * stride[0] + row * stride[1] + key * stride[2],
        stride[2], lesser(p.kv_len - key, 32));
  }

 private:
  const void* entry_;
};

}  // namespace trueattn::cuda
