#include "cpu/matmul/prefetch_queue.h"

#include <cstdint>

namespace trueattn::cpu {

void PrefetchQueue::add(Region region) {
  if (region.bytes <= 0 || region.lines <= 0 || end_ == kCapacity) return;
  if (region.stride == region.bytes) region = {region.data, region.bytes * region.lines, 0, 1};
  if (region.stride == 0) region.lines = 1;
  // A line may reach into one more cache line than its size tells.
  const i64 starts = reinterpret_cast<intptr_t>(region.data) | region.stride;
  if (starts % kCacheLine != 0) region.bytes += kCacheLine - 1;
  cache_lines_ += region.lines * ceil_div(region.bytes, kCacheLine);
  regions_[end_++] = region;
}

int PrefetchQueue::take(const char** addresses, int most, double multiply_adds) {
  const auto due = static_cast<int>(lesser<double>(pace_ * multiply_adds + 1, most));
  int taken = 0;
  while (taken < due && next_ < end_) {
    Region region = regions_[next_];
    i64 offset = offset_;
    while (taken < due) {
      addresses[taken++] = region.data + offset;
      offset += kCacheLine;
      if (offset < region.bytes) continue;
      offset = 0;
      if (--region.lines == 0) break;
      region.data += region.stride;
    }
    offset_ = offset;
    regions_[next_] = region;
    if (region.lines == 0) ++next_;
  }
  if (later_ == nullptr) return taken;
  return taken + later_->take(addresses + taken, most - taken, multiply_adds);
}

}  // namespace trueattn::cpu
