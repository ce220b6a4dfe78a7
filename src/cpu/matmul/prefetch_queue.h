#pragma once

#include <array>
#include <cstdint>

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
  // When this queue is empty, `later` gets its turn.
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only added regions are read.
  explicit PrefetchQueue(PrefetchQueue* later = nullptr) : later_(later) {}

  void clear() {
    next_ = end_ = 0;
    offset_ = 0;
  }

  // What does not fit is left out.
  void add(Region region) {
    if (region.bytes <= 0 || region.lines <= 0 || end_ == kCapacity) return;
    if (region.stride == region.bytes) region = {region.data, region.bytes * region.lines, 0, 1};
    if (region.stride == 0) region.lines = 1;
    // A line may reach into one more cache line than its size tells.
    const i64 start = reinterpret_cast<intptr_t>(region.data) | region.stride;
    if (start % kCacheLine != 0) region.bytes += kCacheLine - 1;
    regions_[end_++] = region;
  }

  // The first queue that holds anything, or null.
  PrefetchQueue* waiting() {
    PrefetchQueue* queue = this;
    while (queue != nullptr && queue->next_ == queue->end_) queue = queue->later_;
    return queue;
  }

  // Writes the next addresses, made up with repeats if there are too few. It must not be empty.
  [[gnu::noinline]] void take(const char** addresses, int count) {
    Region region = regions_[next_];
    i64 offset = offset_;
    for (int i = 0; i < count; ++i) {
      addresses[i] = region.data + offset;
      offset += kCacheLine;
      if (offset < region.bytes) continue;
      offset = 0;
      if (--region.lines > 0) {
        region.data += region.stride;
      } else if (++next_ < end_) {
        region = regions_[next_];
      } else {
        for (int j = i + 1; j < count; ++j) addresses[j] = addresses[i];
        return clear();
      }
    }
    regions_[next_] = region;
    offset_ = offset;
  }

 private:
  static constexpr int kCapacity = 96;

  PrefetchQueue* later_;
  int next_ = 0, end_ = 0;
  i64 offset_ = 0;  // Within the next line.
  std::array<Region, kCapacity> regions_;
};

}  // namespace trueattn::cpu
