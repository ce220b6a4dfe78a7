#pragma once

#include <array>

#include "cpu/line.h"
#include "cpu/matmul/matrix.h"

namespace trueattn::cpu {

// 0 if the elements are not adjacent: such lines are not worth fetching ahead.
inline int contiguous_bytes(const Line& line, int count) {
  return line.stride == 1 ? count * size_of(line.type) : 0;
}

// Evenly spaced lines of contiguous memory.
struct Region {
  const char* data;
  i64 bytes;   // Of a line.
  i64 stride;  // In bytes.
  i64 lines;
};

// Memory that will be needed soon. Matrix products fetch it bit by bit, while the bus is idle.
class PrefetchQueue {
 public:
  // Products serve `later` too, after this one.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only added regions are read.
  explicit PrefetchQueue(PrefetchQueue* later = nullptr) : later_(later) {}

  void clear() {
    next_ = end_ = 0;
    offset_ = cache_lines_ = 0;
    pace_ = 1;
  }

  // What does not fit is left out.
  void add(Region region);

  // Spreads what was added over this many multiply-adds. Fetching faster than need be holds up the
  // products' own loads.
  void spread_over(double multiply_adds) {
    pace_ = static_cast<double>(cache_lines_) / (multiply_adds + 1);
  }

  bool has_any() const { return next_ < end_ || (later_ != nullptr && later_->has_any()); }

  // Writes the addresses that are due during some multiply-adds, and returns how many.
  int take(const char** addresses, int most, double multiply_adds);

 private:
  static constexpr int kCapacity = 96;

  PrefetchQueue* later_;
  int next_ = 0, end_ = 0;
  i64 offset_ = 0;  // Within the next line.
  i64 cache_lines_ = 0;
  double pace_ = 1;  // Cache lines for each multiply-add.
  std::array<Region, kCapacity> regions_;
};

}  // namespace trueattn::cpu
