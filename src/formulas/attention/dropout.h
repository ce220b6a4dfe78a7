// The words from which the dropout mask is drawn. A seed's words never change.
#pragma once

#include "formulas/attention/sequences.h"

namespace trueattn {

struct PhiloxWords {
  u32 word[4];
};

// Philox4x32-10 of the counter (index, head, batch, 0).
TRUEATTN_INLINE PhiloxWords philox(u64 seed, u32 index, u32 head, u32 batch) {
  PhiloxWords x{{index, head, batch, 0}};
  u32 low = static_cast<u32>(seed);
  u32 high = static_cast<u32>(seed >> 32);
  for (int round = 0; round < 10; ++round) {
    const u64 p = u64{x.word[0]} * 0xD2511F53U;
    const u64 q = u64{x.word[2]} * 0xCD9E8D57U;
    x = {{static_cast<u32>(q >> 32) ^ x.word[1] ^ low, static_cast<u32>(q),
          static_cast<u32>(p >> 32) ^ x.word[3] ^ high, static_cast<u32>(p)}};
    low += 0x9E3779B9U;
    high += 0xBB67AE85U;
  }
  return x;
}

// The queries' words, or the keys'.
struct TokenWords {
  Operand words;     // (H, tokens, 2)
  Operand starts;    // Present if the words are packed.
  BatchShape batch;  // Of the words.
  int tokens;
  int axis;  // Of the origin.
};

struct DropoutProblem {
  BatchShape batch;
  i64 entries_per_call;  // The batch index starts again after this many entries.
  int heads;
  TokenWords queries, keys;
  Operand seeds;    // () of 64 bits, or (2) of 32
  Operand origins;  // (4)
  u64 seed;
  i64 origin[4];

  // The rows of words, one for each head of each entry or pack.
  TRUEATTN_INLINE i64 rows(const TokenWords& side) const { return side.batch.count() * heads; }
};

// Writes a row's words from `token` on, as far as they belong to one batch entry. Padding between
// packed sequences gets words that nothing reads.
class DropoutWriter {
 public:
  TRUEATTN_INLINE DropoutWriter(const DropoutProblem& p, const TokenWords& side, i64 row, int token)
      : side_(side), seed_(p.seed), end_(side.tokens) {
    BatchIndex b = side.batch.index(row / p.heads);
    const i64 head = row % p.heads;
    row_ = static_cast<u32*>(side.words.data) + side.words.offset(b, head);
    if (p.batch.count() == 0) return;
    i64 first = 0;
    if (side.starts.present) {
      const auto start = [&](i64 n) { return side.starts.integer(b, n); };
      b.at[3] = last_that_starts_by(token, p.batch.sequences(), start);
      first = start(b.at[3]);
      if (b.at[3] + 1 < p.batch.sequences())
        end_ = static_cast<int>(clamped<i64>(start(b.at[3] + 1), token + 1, side.tokens));
    }
    if (p.seeds.present) {
      seed_ = static_cast<u64>(p.seeds.integer(b));
      if (size_of(p.seeds.type) == 4) seed_ = seed_ << 32 | static_cast<u32>(p.seeds.integer(b, 1));
    }
    const auto origin = [&](int axis) {
      return static_cast<u32>(p.origins.present ? p.origins.integer(b, axis) : p.origin[axis]);
    };
    entry_ = origin(0) + static_cast<u32>(p.batch.flat(b) % p.entries_per_call);
    head_ = origin(1) + static_cast<u32>(head);
    origin_ = origin(side.axis) - static_cast<u32>(first);
  }

  TRUEATTN_INLINE int end() const { return end_; }

  TRUEATTN_INLINE void write(int token) const {
    const PhiloxWords words = philox(seed_, origin_ + static_cast<u32>(token), head_, entry_);
    const bool of_query = side_.axis == 2;
    u32* pair = row_ + token * side_.words.stride[1];
    pair[0] = of_query ? words.word[0] : words.word[2];
    pair[side_.words.stride[2]] = of_query ? words.word[1] : words.word[3];
  }

 private:
  const TokenWords& side_;
  u32* row_;
  u64 seed_;
  int end_;
  u32 entry_ = 0, head_ = 0, origin_ = 0;
};

}  // namespace trueattn
