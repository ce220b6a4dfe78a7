// What scoring needs to know about each query of a tile, worked out once and kept in shared memory.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/tiles/fragment.cuh"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {

using DropoutWords = Packed<u32, 2>;

// Calls put(byte offset, 8-byte value) for each field of the tile's `row` but its statistics. A
// query past the end sees no key and is otherwise like the last.
template <class Put>
TRUEATTN_DEVICE void describe_query(const Problem& p, const QueryInfoLayout& at, const Entry& b,
                                    int head, int query, int row, Put put) {
  const EntryRanges ranges(p, b);
  const int inside = lesser(query, b.queries.count - 1);
  put(at.keys + row * 8, ranges.keys(query));
  if (at.position > at.words) {
    const u32* words = element<u32>(p.q_dropout_words, b, head, inside);
    put(at.words + row * 8, DropoutWords{{words[0], words[p.q_dropout_words.stride[2]]}});
  }
  if (at.segment > at.position) {
    // Leaves room to subtract a key's index.
    put(at.position + row * 8, greater(ranges.position(inside), -(i64{1} << 62)));
  }
  if (at.bytes > at.segment) put(at.segment + row * 8, p.q_segment_ids.integer(b, inside));
}

// A tile's info in shared memory. Only those of the backward pass have Statistics.
template <class Settings, int Queries, bool Statistics>
struct QueryInfo {
  using Real = RealOf<Settings::kType>;

  TRUEATTN_DEVICE static constexpr QueryInfoLayout layout() {
    return query_info_layout(Queries, Statistics ? sizeof(Real) : 0, Settings::kDropout,
                             Settings::kNeedsPlace, Settings::kSegments);
  }

  u32 address;

  // One thread for each row.
  TRUEATTN_DEVICE void describe(const Problem& p, const Entry& b, int head, int query,
                                int row) const {
    describe_query(p, layout(), b, head, query, row,
                   [&](int offset, auto value) { ptx::store_shared(address + offset, value); });
  }

  // The shift is finite. A row that gives no weight has an infinite log2_sum and a row term of 0.
  TRUEATTN_DEVICE Real shift(int row) const { return get<Real>(layout().shift, row); }
  TRUEATTN_DEVICE Real log2_sum(int row) const { return get<Real>(layout().log2_sum, row); }
  // sum(dO * O) - d_lse
  TRUEATTN_DEVICE Real row_term(int row) const { return get<Real>(layout().row_term, row); }

  TRUEATTN_DEVICE KeyRange keys(int row) const { return get<KeyRange>(layout().keys, row); }
  TRUEATTN_DEVICE DropoutWords words(int row) const {
    return get<DropoutWords>(layout().words, row);
  }
  TRUEATTN_DEVICE i64 position(int row) const { return get<i64>(layout().position, row); }
  TRUEATTN_DEVICE i64 segment(int row) const { return get<i64>(layout().segment, row); }

 private:
  template <class T>
  TRUEATTN_DEVICE T get(int array, int row) const {
    return ptx::load_shared<T>(address + array + row * static_cast<int>(sizeof(T)));
  }
};

}  // namespace trueattn::cuda
