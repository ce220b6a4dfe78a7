// Global memory: host memory between poisoned margins and inaccessible pages.
#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "formulas/scalar.h"

namespace trueattn::emulator {

// Aligned to 256 bytes, like the driver's, and full of NaN unless it is huge. Null on failure.
void* allocate(int device, size_t bytes);
bool deallocate(void* address);
bool is_allocated(const void* address, size_t bytes);

// The one that holds what check_global has just admitted.
std::span<const u8> latest_checked_allocation();

// While one exists, check_global admits just this device's allocations.
class DeviceMemoryInUse {
 public:
  explicit DeviceMemoryInUse(int device);

  // Reports a write into a margin, which only a plain pointer can make unnoticed.
  std::optional<std::string> stray_write() const;

 private:
  std::lock_guard<std::mutex> lock_;
  int device_;
};

}  // namespace trueattn::emulator
