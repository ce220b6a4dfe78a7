// The lines of a tensor lie too far apart for the processor to fetch them ahead by itself.
#pragma once

#include "cpu/attention/unit.h"
#include "cpu/matmul/prefetch_queue.h"

namespace trueattn::cpu {

// How many lines of `count` elements a loop should fetch ahead, to keep the memory busy.
inline int lines_ahead(const Lines& lines, int count) {
  constexpr int kBytesAhead = 4096;
  return clamped(kBytesAhead / (count * size_of(lines.first.type)), 2, 32);
}

TRUEATTN_INLINE void prefetch(const char* data, int bytes) {
  for_each_cache_line(data, bytes, [](const char* address) {
    __builtin_prefetch(address);
    asm volatile("");  // Or GCC finds this function free of effects, and drops its calls.
  });
}

// Walks the lines of some rows or keys, fetching ahead.
template <class Token>
class LineWalk {
 public:
  LineWalk(const Lines& lines, std::span<const Token> tokens, int columns)
      : lines_(lines),
        tokens_(tokens),
        columns_(columns),
        bytes_(contiguous_bytes(lines.first, columns)),
        ahead_(lines_ahead(lines, columns)) {
    for (int i = 0; i < lesser<i64>(ahead_, std::ssize(tokens)); ++i)
      prefetch(lines_[tokens_[i]].data, bytes_);
  }

  DType type() const { return lines_.first.type; }
  int columns() const { return columns_; }

  // For each i in order.
  TRUEATTN_INLINE Line operator[](int i) const {
    if (i + ahead_ < std::ssize(tokens_)) prefetch(lines_[tokens_[i + ahead_]].data, bytes_);
    return lines_[tokens_[i]];
  }

 private:
  Lines lines_;
  std::span<const Token> tokens_;
  int columns_, bytes_, ahead_;
};

// Whether an operand shaped like the scores is small or reread often enough to need no fetching.
inline bool stays_in_cache(const Problem& p, const Operand& x) {
  constexpr i64 kCacheBytes = 1 << 19;
  return x.stride[1] == 0 || score_extents(p).stored_by(x).count() * size_of(x.type) <= kCacheBytes;
}

}  // namespace trueattn::cpu
