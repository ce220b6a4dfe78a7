// The lines of a tensor lie too far apart for the processor to fetch them ahead by itself.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

#include "cpu/attention/passes.h"
#include "cpu/attention/unit.h"
#include "cpu/matmul/matrix.h"

namespace trueattn::cpu {

// 0 if the elements are not adjacent: such lines are not worth fetching ahead.
inline int contiguous_bytes(const Line& line, int count) {
  return line.stride == 1 ? count * size_of(line.type) : 0;
}

template <class Visit>
TRUEATTN_INLINE void for_each_cache_line(const char* data, int bytes, const Visit& visit) {
  const auto first = reinterpret_cast<uintptr_t>(data);
  const uintptr_t end = first + bytes;
  for (uintptr_t at = first / kCacheLine * kCacheLine; at < end; at += kCacheLine) {
    visit(reinterpret_cast<const char*>(at));  // NOLINT(performance-no-int-to-ptr)
  }
}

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

// Consecutive keys, as tokens for a LineWalk.
struct KeyRun {
  int first, count;

  int size() const { return count; }
  int operator[](int i) const { return first + i; }
};

// Walks the lines of some rows or keys, fetching ahead.
template <class Tokens>
class LineWalk {
 public:
  LineWalk(const Lines& lines, Tokens tokens, int columns)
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
  Tokens tokens_;
  int columns_, bytes_, ahead_;
};

// Whether an operand shaped like the scores is small or reread often enough to need no fetching.
inline bool stays_in_cache(const Problem& p, const Operand& x) {
  constexpr i64 kCacheBytes = 1 << 19;
  return x.stride[1] == 0 || score_extents(p).stored_by(x).count() * size_of(x.type) <= kCacheBytes;
}

// Memory that will be needed soon. Matrix products fetch it bit by bit, while the bus is idle.
class PrefetchQueue {
 public:
  PrefetchQueue() {}  // NOLINT: = default would let {} zero the whole array.

  void clear() { next_ = end_ = 0; }
  PrefetchQueue* unless_empty() { return next_ < end_ ? this : nullptr; }

  // What does not fit is left out.
  void add(const Lines& lines, std::span<const Row> rows, int first_column, int count) {
    const char** end = &addresses_[end_];
    const int bytes = contiguous_bytes(lines.first, count);
    const char** last_start = &addresses_[kCapacity - 2 - bytes / kCacheLine];
    for (const Row& row : rows) {
      if (end > last_start) break;
      for_each_cache_line(lines[row].at(first_column), bytes,
                          [&](const char* address) { *end++ = address; });
    }
    end_ = static_cast<int>(end - addresses_.data());
  }

  // The next `count` addresses, made up with repeats; null if none are waiting.
  const char* const* take(int count) {
    if (next_ >= end_ || next_ + count > kCapacity) return nullptr;
    if (next_ + count > end_)
      std::fill(&addresses_[end_], &addresses_[next_ + count], addresses_[next_]);
    return &addresses_[std::exchange(next_, lesser(next_ + count, end_))];
  }

 private:
  static constexpr int kCapacity = 4096;

  int next_ = 0, end_ = 0;
  std::array<const char*, kCapacity + 1> addresses_;
};

}  // namespace trueattn::cpu
