#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

#include "cpu/line.h"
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

// Memory that will be needed soon. Matrix products fetch it bit by bit, while the bus is idle.
class PrefetchQueue {
 public:
  PrefetchQueue() {}  // NOLINT: = default would let {} zero the whole array.

  void clear() { next_ = end_ = 0; }
  PrefetchQueue* unless_empty() { return next_ < end_ ? this : nullptr; }

  // Adds a part of lines[row] for each row. What does not fit is left out.
  template <class Lines, class Rows>
  void add(const Lines& lines, Rows rows, int first_column, int count) {
    const char** end = &addresses_[end_];
    const int bytes = contiguous_bytes(lines.first, count);
    const char** last_start = &addresses_[kCapacity - 2 - bytes / kCacheLine];
    for (const auto& row : rows) {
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
