// A tile's dropout words and mask bits in shared memory. They may have any strides, so the lanes of
// a loading warp copy them, not TMA.
#pragma once

#include "cuda/kernels/attention/mask_bits.cuh"
#include "cuda/kernels/attention/query_info.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"
#include "cuda/kernels/ptx/hopper/bulk.cuh"

namespace trueattn::cuda::hopper {

template <class Settings>
class TileBits {
 public:
  static constexpr bool kExist = Settings::kDropout || Settings::kMask;
  static constexpr int kArrivals = kExist ? kWarpSize : 0;
  static constexpr int kMaskRows = Settings::kMaskByQuery ? Settings::kQueries
                                   : Settings::kMask      ? 1
                                                          : 0;

  TRUEATTN_DEVICE explicit TileBits(u32 address) : address_(address) {}

  // Queries and keys count from the tile's first.
  TRUEATTN_DEVICE DropoutWords dropout(int key) const {
    return ptx::load_shared<DropoutWords>(address_ + key * sizeof(DropoutWords));
  }
  TRUEATTN_DEVICE u32 mask(int query, int word) const {
    return ptx::load_shared<u32>(mask_address(word * kMaskRows + (kMaskRows > 1 ? query : 0)));
  }

  // All lanes call it, and each arrives once.
  TRUEATTN_DEVICE void load(const Problem& p, const TileSummaries& summaries, const Entry& b,
                            int head, int first_query, int first_key, TileClass tile_class,
                            u32 barrier) const {
    if constexpr (Settings::kDropout) copy_dropout(p, b, head, first_key);
    if (Settings::kMask && tile_class.has(TileClass::kCutByMask)) {
      const Operand& bits = summaries.mask_bits;
      if (!bits.present) {
        const MaskBits words(p, summaries, b);
        for_mask_words(p, first_query, first_key, [&](u32 to, int query, int word) {
          ptx::store_shared(to, words.get(p, summaries, head, query, word));
        });
        // The arrival that follows copies would not order these stores.
        finish_loading();
        ptx::mbarrier_arrive(barrier);
        return;
      }
      const u32* words = element<u32>(bits, b, head);
      for_mask_words(p, first_query, first_key, [&](u32 to, int query, int word) {
        ptx::copy_async<4>(to, words + query * bits.stride[1] + word * bits.stride[2]);
      });
    }
    ptx::mbarrier_arrive_after_copies(barrier);
  }

  // A loading warp must call it before it exits.
  TRUEATTN_DEVICE static void finish_loading() {
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  }

 private:
  TRUEATTN_DEVICE u32 mask_address(int index) const {
    return address_ + (Settings::kDropout ? Settings::kKeys * sizeof(DropoutWords) : 0) + index * 4;
  }

  TRUEATTN_DEVICE void copy_dropout(const Problem& p, const Entry& b, int head,
                                    int first_key) const {
    const int lane = ptx::lane_index();
    const u32* words = element<u32>(p.kv_dropout_words, b, head, 0, lane % 2);
#pragma unroll 2
    for (int i = lane; i < 2 * Settings::kKeys; i += kWarpSize) {
      const int key = lesser(first_key + i / 2, b.keys.count - 1);
      ptx::copy_async<4>(address_ + i * 4, words + key * p.kv_dropout_words.stride[1]);
    }
  }

  // Calls put(address, query, word) with the problem's indices, for this lane's share.
  template <class Put>
  TRUEATTN_DEVICE void for_mask_words(const Problem& p, int first_query, int first_key,
                                      Put put) const {
    constexpr int kWords = Settings::kKeys / 32;
#pragma unroll 1
    for (int i = ptx::lane_index(); i < kMaskRows * kWords; i += kWarpSize) {
      const int row = i / kWords, word = i % kWords;
      put(mask_address(word * kMaskRows + row), lesser(first_query + row, p.q_len - 1),
          first_key / 32 + word);
    }
  }

  u32 address_;
};

}  // namespace trueattn::cuda::hopper
