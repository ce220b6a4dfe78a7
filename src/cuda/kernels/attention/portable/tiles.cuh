// What the portable kernels have in common: their tiles and their logits.
#pragma once

#include "cuda/kernels/attention/portable/shapes.h"
#include "cuda/kernels/attention/scores.cuh"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/tiles/mma.cuh"

namespace trueattn::cuda {

template <class Settings, bool Backward>
struct PortableTiles {
  static constexpr DType kType = Settings::kType;
  static constexpr int kQueries = Settings::kQueries, kKeys = Settings::kKeys;
  using Real = RealOf<kType>;
  using Bias = SharedTile<Settings::kBiasType, Settings::kBiasByQuery ? kQueries : 8, kKeys>;
  using Info = QueryInfo<Settings, kQueries, Backward>;

  TRUEATTN_DEVICE static constexpr SharedLayout layout() {
    return shared_layout(
        {kQueries, kKeys, Settings::kThreads / kWarpSize, Settings::kDim, Settings::kVDim,
         Settings::kStages},
        {size_of(kType), Settings::kBias ? size_of(Settings::kBiasType) : 0, Settings::kBiasByQuery,
         Settings::kDropout, Settings::kNeedsPlace, Settings::kSegments, Settings::kDirections},
        Backward);
  }

  int stage = 0;
  int offset = 0;  // Of the tiles before the bias.

  TRUEATTN_DEVICE static PortableTiles of_direction(int n) {
    return {0, layout().tangents + n * layout().tangent_bytes};
  }

  TRUEATTN_DEVICE SharedTile<kType, kKeys, Settings::kDim> k() const { return {at(layout().k)}; }
  TRUEATTN_DEVICE SharedTile<kType, kKeys, Settings::kVDim> v() const { return {at(layout().v)}; }
  TRUEATTN_DEVICE SharedTile<kType, kQueries, kKeys> weights() const {
    return {at(layout().weights)};
  }
  TRUEATTN_DEVICE SharedTile<kType, kQueries, kKeys> d_logits() const {
    return {at(layout().d_logits)};
  }
  TRUEATTN_DEVICE SharedTile<kType, kQueries, Settings::kDim> q() const {
    return {staged(layout().q)};
  }
  TRUEATTN_DEVICE SharedTile<kType, kQueries, Settings::kVDim> d_out() const {
    return {staged(layout().d_out)};
  }
  TRUEATTN_DEVICE Bias bias() const { return {staged(layout().bias)}; }
  TRUEATTN_DEVICE Info info() const { return {staged(layout().info)}; }

  template <class T>
  TRUEATTN_DEVICE SharedValue<T> shared_value() const {
    static_assert(sizeof(T) <= kJobBytes);
    return {at(layout().job)};
  }

  // `words` are those of a head's `keys`, from key 0 on.
  TRUEATTN_DEVICE void copy_key_words(const Problem& p, const u32* words, int keys,
                                      int first_key) const {
    for (int n = ptx::thread_index(); n < 2 * kKeys; n += Settings::kThreads) {
      const int key = lesser(first_key + n / 2, keys - 1);
      ptx::copy_async<4>(
          staged(layout().key_words) + 4 * n,
          words + key * p.kv_dropout_words.stride[1] + n % 2 * p.kv_dropout_words.stride[2]);
    }
  }

  // From here on, a warp's fragment of scores has its corner at (row, column) in the tile.

  template <class F, class Place, class Observe = IgnorePairs>
  TRUEATTN_DEVICE void make_logits(F& scores, F& slopes, int column, const Problem& p,
                                   const Scales<Real>& scales, const Place& place,
                                   const BackwardArguments* keeper = nullptr,
                                   Observe observe = {}) const {
    const auto load_bias = [&](int first) {
      return bias().template load<typename F::template WithColumns<16>>(place.first_row,
                                                                        column + first);
    };
    to_logits<Settings>(scores, slopes, p, scales, place, load_bias, keeper, observe);
  }

  // Calls body(q, k, kept) for every pair.
  template <class F, class Body>
  TRUEATTN_DEVICE void draw(int row, int column, const Problem& p, Body body) const {
    if constexpr (Settings::kDropout) {
      const auto query_words = [&](int q) { return info().words(row + F::query(q)); };
      const auto key_words = [&](int k) {
        return ptx::load_shared<DropoutWords>(staged(layout().key_words) +
                                              (column + F::key(k)) * 8);
      };
      draw_dropout<F>(p.keep_threshold, query_words, key_words, body);
    } else {
      F::for_pairs([&](int q, int k) { body(q, k, true); });
    }
  }

 private:
  TRUEATTN_DEVICE u32 at(int place) const {
    return ptx::shared_base() + (Settings::kDirections == 0 ? 0 : offset) + place;
  }
  TRUEATTN_DEVICE u32 staged(int place) const {
    return at(place) + (Settings::kStages == 1 ? 0 : stage * layout().stage_bytes);
  }
};

// One head of q, k, v or d_out, whose first element is at `data`.
template <DType Type>
TRUEATTN_DEVICE GlobalMatrix<Type> head_matrix(const Operand& tensor, const StoredOf<Type>* data,
                                               int rows, int columns) {
  return {data, tensor.stride[0], tensor.stride[2], rows, columns};
}

// Starts to copy a tile of one head of k or v, whose corner is (first_key, column) in `head`. For
// paged keys `head` is as if all lay in page 0. All threads must call it.
template <class Settings, class Tile>
TRUEATTN_DEVICE void copy_key_tile(Tile to, const GlobalMatrix<Tile::kType>& head, int first_key,
                                   int column, const Problem& p, PageTable table, i64 page_stride) {
  if constexpr (!Settings::kPaged) {
    to.template copy<Settings::kThreads, Settings::kVectors>(head.from(first_key, column));
  } else {
    // A lane looks up every 32nd key, and passes it to the lanes that copy its pieces.
    constexpr int kEach = Tile::kRows / kWarpSize;
    i64 offsets[kEach];
    repeat<kEach>([&](int i) {
      const int key = first_key + i * kWarpSize + ptx::lane_index();
      const int page = key < head.rows ? table.page(p, key / p.pages.size) : 0;
      offsets[i] = page * page_stride + key % p.pages.size * head.row_stride;
    });
    const auto row_address = [&](int row) {
      i64 offset = 0;
      repeat<kEach>([&](int i) {
        const i64 theirs = ptx::shuffle(offsets[i], row % kWarpSize);
        if (row / kWarpSize == i) offset = theirs;
      });
      return first_key + row < head.rows ? head.data + offset + column * head.column_stride
                                         : nullptr;
    };
    to.template copy_rows<Settings::kThreads, Settings::kVectors>(row_address, head.column_stride,
                                                                  head.columns - column);
  }
}

// A bias that does not vary by query has as many rows as any tile needs.
template <DType Type>
TRUEATTN_DEVICE GlobalMatrix<Type> bias_matrix(const Problem& p, const StoredOf<Type>* data) {
  return {data, p.bias.stride[1], p.bias.stride[2], p.bias.stride[1] == 0 ? 0x7fffffff : p.q_len,
          p.kv_len};
}

}  // namespace trueattn::cuda
