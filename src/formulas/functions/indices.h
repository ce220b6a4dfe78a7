// The arguments of score and mask functions, and where what is hoisted from them lies.
#pragma once

#include "formulas/attention/visibility.h"
#include "formulas/functions/operations.h"

namespace trueattn::functions {

// What a value depends on. A value's axes are never a smaller number than those of its operands.
using Axes = int;
constexpr Axes kEntry = 1, kHead = 2, kDiagonal = 4, kQuery = 8, kKey = 16, kScore = 32;
constexpr Axes kPair = kQuery | kKey, kTokens = kDiagonal | kPair;
constexpr Axes kEverything = kEntry | kHead | kPair | kScore;

// From indices within the call to those of the whole problem.
struct Indices {
  const Problem& p;
  const Entry& b;

  TRUEATTN_INLINE i64 batch() const {
    return p.entry_numbers.present ? p.entry_numbers.integer(b) : p.batch.flat(b);
  }
  TRUEATTN_INLINE i64 head(int head) const { return moved(p.head_origin, head); }
  TRUEATTN_INLINE i64 key(int key) const { return moved(p.key_origin, key); }
  TRUEATTN_INLINE i64 query(int query) const { return moved(p.key_origin, position(query)); }
  TRUEATTN_INLINE i64 distance(int query, int key) const {
    return operations::subtract<i64>(key, position(query));
  }

 private:
  TRUEATTN_INLINE i64 moved(const Operand& origin, i64 index) const {
    return origin.present ? operations::add(origin.integer(b), index) : index;
  }
  // Of padding too, as other entries may share what is hoisted.
  TRUEATTN_INLINE i64 position(int query) const {
    return p.q_positions.present ? p.q_positions.integer(b, query)
                                 : EntryRanges(p, b).offset + query;
  }
};

// Of a hoisted array. In a packed call the sequences follow one another.
class Layout {
 public:
  struct OfEntry {
    i64 first, head_stride, query_stride, key_stride;

    TRUEATTN_INLINE i64 operator()(int head, int query, int key) const {
      return first + head * head_stride + query * query_stride + key * key_stride;
    }

    // What a tile reads of an array that is not by pair: `count` elements from `first` on.
    struct Run {
      i64 first, count;
    };
    TRUEATTN_INLINE Run of_tile(int head, KeyRange queries, KeyRange keys) const {
      return {(*this)(head, query_stride < 0 ? queries.end - 1 : queries.begin, keys.begin),
              1 + (query_stride == 0 ? 0 : queries.size() - 1) +
                  (key_stride == 0 ? 0 : keys.size() - 1)};
    }
  };

  TRUEATTN_INLINE Layout(const Problem& p, Axes axes)
      : axes_(axes),
        packs_((axes & kEntry) == 0 ? 1 : (p.packed ? p.batch.packs() : p.batch).count()),
        heads_((axes & kHead) == 0 ? 1 : p.heads) {
    const i64 sequences = p.packed && (axes & kEntry) != 0 ? p.batch.sequences() : 1;
    const i64 queries = p.q_tokens;
    const i64 keys = p.packs_keys() ? p.kv_tokens : sequences * p.kv_len;
    const Axes tokens = axes & kTokens;
    line_ = tokens == kPair       ? queries * keys
            : tokens == kDiagonal ? queries + keys
            : tokens == kQuery    ? queries
            : tokens == kKey      ? keys
                                  : sequences;
  }

  TRUEATTN_INLINE i64 size() const { return packs_ * heads_ * line_; }

  TRUEATTN_INLINE OfEntry of(const Problem& p, const Entry& b) const {
    const bool by_entry = (axes_ & kEntry) != 0;
    const i64 sequence = by_entry && b.packed ? b.at[3] : 0;
    const i64 pack = !by_entry  ? 0
                     : b.packed ? p.batch.packs().flat({{b.at[0], b.at[1], b.at[2], 0}})
                                : p.batch.flat(b);
    const i64 first = pack * heads_ * line_;
    const i64 by_head = (axes_ & kHead) == 0 ? 0 : line_;
    const i64 first_key = b.packed && !p.paged() ? b.keys.first : sequence * p.kv_len;
    switch (axes_ & kTokens) {
      case kPair:
        return {first, by_head, p.kv_len, 1};
      case kDiagonal:
        return {first + b.queries.first + first_key + b.queries.count - 1, by_head, -1, 1};
      case kQuery:
        return {first + b.queries.first, by_head, 1, 0};
      case kKey:
        return {first + first_key, by_head, 0, 1};
      default:
        return {first + sequence, by_head, 0, 0};
    }
  }

 private:
  Axes axes_;
  i64 packs_, heads_, line_;
};

}  // namespace trueattn::functions
