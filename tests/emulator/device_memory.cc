#include "device_memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "machine.h"

namespace trueattn::emulator {
namespace {

constexpr i64 kPage = 4096;
constexpr i64 kGuardBytes = 1 << 20;
// Larger allocations are left untouched, so that a test of 64-bit offsets uses little memory.
constexpr size_t kMostPoisonedBytes = 256 << 20;
constexpr u8 kPoison = 0xff;

// [guard][margin][begin, end)[margin][guard]
struct Allocation {
  u8* pages;
  u8* begin;
  u8* end;
  u8* pages_end;
  int device;

  bool holds(const void* address, u64 bytes) const {
    const auto* first = static_cast<const u8*>(address);
    return first >= begin && first <= end && bytes <= static_cast<u64>(end - first);
  }
};

std::mutex mutex;
std::map<const void*, Allocation> allocations;
int device_in_use = 0;
std::array<Allocation, 2> recently_used{};

// The one that starts last at or before `address`.
const Allocation* allocation_before(const void* address) {
  const auto after = allocations.upper_bound(address);
  return after == allocations.begin() ? nullptr : &std::prev(after)->second;
}

bool is_poison(const u8* begin, const u8* end) {
  return begin == end || (*begin == kPoison && std::memcmp(begin, begin + 1, end - begin - 1) == 0);
}

[[noreturn]] void report_outside(const void* address, u64 bytes) {
  const auto* first = static_cast<const u8*>(address);
  for (const auto& [key, near] : allocations) {
    if (first < near.pages - kGuardBytes || first >= near.pages_end + kGuardBytes) continue;
    fault("a global access is out of bounds: ", bytes, " bytes at offset ", first - near.begin,
          " of an allocation of ", near.end - near.begin, " on device ", near.device);
  }
  fault("a global access is out of bounds: ", bytes, " bytes at ", address,
        ", far from every allocation");
}

}  // namespace

void* allocate(int device, size_t bytes) {
  const i64 padded = round_up(static_cast<i64>(bytes), 256);
  const i64 mapped = round_up(padded, kPage);
  void* memory = mmap(nullptr, mapped + 2 * kGuardBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
  u8* pages = static_cast<u8*>(memory) + kGuardBytes;
  mprotect(pages, mapped, PROT_READ | PROT_WRITE);
  u8* begin = pages + mapped - padded;
  const Allocation allocation{pages, begin, begin + bytes, pages + mapped, device};
  std::fill(pages, bytes <= kMostPoisonedBytes ? allocation.end : begin, kPoison);
  std::fill(allocation.end, allocation.pages_end, kPoison);
  const std::lock_guard lock(mutex);
  allocations.emplace(begin, allocation);
  return begin;
}

bool deallocate(void* address) {
  const std::lock_guard lock(mutex);
  const auto node = allocations.extract(address);
  if (node.empty()) return false;
  const Allocation& allocation = node.mapped();
  munmap(allocation.pages - kGuardBytes, allocation.pages_end - allocation.pages + 2 * kGuardBytes);
  return true;
}

bool is_allocated(const void* address, size_t bytes) {
  const std::lock_guard lock(mutex);
  const Allocation* allocation = allocation_before(address);
  return allocation != nullptr && allocation->holds(address, bytes);
}

DeviceMemoryInUse::DeviceMemoryInUse(int device) : lock_(mutex), device_(device) {
  device_in_use = device;
  recently_used = {};
}

std::optional<std::string> DeviceMemoryInUse::stray_write() const {
  for (const auto& [key, a] : allocations) {
    if (a.device != device_) continue;
    if (is_poison(a.pages, a.begin) && is_poison(a.end, a.pages_end)) continue;
    return concat("a plain pointer wrote out of bounds, beside an allocation of ", a.end - a.begin,
                  " bytes");
  }
  return std::nullopt;
}

std::span<const u8> latest_checked_allocation() {
  return {recently_used[0].begin, recently_used[0].end};
}

void check_global(const void* address, u64 bytes, u32 alignment) {
  if ((reinterpret_cast<u64>(address) & (alignment - 1)) != 0) {
    fault("global address ", address, " is not aligned to ", alignment, " bytes");
  }
  if (bytes == 0 || recently_used[0].holds(address, bytes)) return;
  std::swap(recently_used[0], recently_used[1]);
  if (recently_used[0].holds(address, bytes)) return;
  const Allocation* found = allocation_before(address);
  if (found == nullptr || !found->holds(address, bytes) || found->device != device_in_use) {
    report_outside(address, bytes);
  }
  recently_used[0] = *found;
}

}  // namespace trueattn::emulator
