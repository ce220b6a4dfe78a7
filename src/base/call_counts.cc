#include "base/call_counts.h"

#include <array>
#include <atomic>

namespace trueattn {
namespace {

// In the order of KernelFamily.
constexpr std::array kFamilyNames = {"cpu/attention", "cpu/layers", "cuda/portable", "cuda/hopper",
                                     "cuda/layers"};

std::array<std::atomic<u64>, kFamilyNames.size()> counts;

}  // namespace

void count_call(KernelFamily family, const Context& context) {
  if (context.prepare_only) return;
  counts.at(static_cast<size_t>(family)).fetch_add(1, std::memory_order_relaxed);
}

}  // namespace trueattn

const char* trueattn_call_count(int32_t index, uint64_t* calls) {
  if (index < 0 || static_cast<size_t>(index) >= trueattn::counts.size()) return nullptr;
  if (calls != nullptr) *calls = trueattn::counts[index].load(std::memory_order_relaxed);
  return trueattn::kFamilyNames[index];
}
