// The words from which the dropout mask is drawn. A seed's words never change.
#pragma once

#include "formulas/attention/problem.h"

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

struct DropoutProblem {
  BatchShape batch;
  i64 entries_per_call;  // The batch index starts again after this many entries.
  int heads, q_len, kv_len;
  Operand q_words, kv_words;  // (H, T, 2), (H, S, 2)
  Operand seeds;              // () of 64 bits, or (2) of 32
  Operand origins;            // (4)
  u64 seed;
  i64 origin[4];
};

// Writes the words of one head of one batch entry.
class DropoutWriter {
 public:
  TRUEATTN_INLINE DropoutWriter(const DropoutProblem& p, i64 entry, int head)
      : p_(p), b_(p.batch.index(entry)), head_(head), seed_(p.seed) {
    if (p.seeds.present) {
      seed_ = static_cast<u64>(p.seeds.integer(b_));
      if (size_of(p.seeds.type) == 4)
        seed_ = seed_ << 32 | static_cast<u32>(p.seeds.integer(b_, 1));
    }
    for (int axis = 0; axis < 4; ++axis) {
      origin_[axis] =
          static_cast<u32>(p.origins.present ? p.origins.integer(b_, axis) : p.origin[axis]);
    }
    origin_[0] += static_cast<u32>(entry % p.entries_per_call);
    origin_[1] += static_cast<u32>(head);
  }

  TRUEATTN_INLINE void write_query(int query) const { write(p_.q_words, query, origin_[2], 0); }
  TRUEATTN_INLINE void write_key(int key) const { write(p_.kv_words, key, origin_[3], 2); }

 private:
  TRUEATTN_INLINE void write(const Operand& to, int index, u32 origin, int first_word) const {
    const PhiloxWords words =
        philox(seed_, origin + static_cast<u32>(index), origin_[1], origin_[0]);
    u32* pair = static_cast<u32*>(to.data) + to.offset(b_, head_, index);
    pair[0] = words.word[first_word];
    pair[to.stride[2]] = words.word[first_word + 1];
  }

  const DropoutProblem& p_;
  BatchIndex b_;
  int head_;
  u64 seed_;
  u32 origin_[4]{};
};

}  // namespace trueattn
