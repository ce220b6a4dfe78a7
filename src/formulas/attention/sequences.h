// From a packed call's starts to its sequences, and the faults that only the data can show.
#pragma once

#include "formulas/attention/key_source.h"
#include "formulas/attention/visibility.h"

namespace trueattn {

// Whether starts[n] lies between the start before it and the end of the tokens.
TRUEATTN_INLINE bool start_is_in_order(const Operand& starts, const BatchIndex& pack, i64 n,
                                       int tokens) {
  const i64 start = starts.integer(pack, n);
  return start >= (n == 0 ? 0 : starts.integer(pack, n - 1)) && start <= tokens;
}

// The last n below `count` for which first(n) <= `place`, if first never decreases; else 0.
template <class First>
TRUEATTN_INLINE i64 last_that_starts_by(i64 place, i64 count, const First& first) {
  i64 low = 0;
  while (count > 1) {
    const i64 half = count / 2;
    if (first(low + half) <= place) low += half;
    count -= half;
  }
  return low;
}

// What an entry holds, given starts that are in order.
struct EntryContents {
  Entry whole;        // With all tokens up to the next start.
  int q_len, kv_len;  // Without padding.

  TRUEATTN_INLINE EntryContents(const Problem& p, const BatchIndex& b)
      : whole{b, span(p.q_starts, b, p.q_tokens), span(p.kv_starts, b, p.kv_tokens), p.packed},
        q_len(EntryRanges::length(p.q_lengths, b, whole.queries.count)),
        kv_len(EntryRanges::length(p.kv_lengths, b, whole.keys.count)) {}

  // False if the bias or the mask is too short for it.
  TRUEATTN_INLINE bool fits(const Problem& p) const {
    return q_len <= p.q_len && kv_len <= p.kv_len;
  }

  // How many of its page table's entries count.
  TRUEATTN_INLINE int pages(const Problem& p) const {
    return p.paged() ? static_cast<int>(ceil_div(kv_len, p.pages.size)) : 0;
  }

  // What the kernels take of it: nothing if it is faulty. A later pass fills the other tokens.
  TRUEATTN_INLINE Sequence sequence(const Problem& p, bool faulty) const {
    return {{whole.queries.first, faulty ? 0 : lesser(whole.queries.count, p.q_len)},
            {whole.keys.first, faulty ? 0 : kv_len}};
  }

 private:
  TRUEATTN_INLINE static TokenSpan span(const Operand& starts, const BatchIndex& b, int tokens) {
    if (!starts.present) return {0, tokens};
    const auto first = static_cast<int>(starts.integer(b, b.at[3]));
    return {first, static_cast<int>(starts.integer(b, b.at[3] + 1)) - first};
  }
};

}  // namespace trueattn
