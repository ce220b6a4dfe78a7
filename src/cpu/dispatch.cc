#include "cpu/dispatch.h"

#include <atomic>
#include <string_view>
#include <vector>

#include "base/error.h"

#if defined(__aarch64__)
#include <hwy/detect_targets.h>
#include <sys/auxv.h>
#endif

namespace trueattn::cpu {
namespace {

// For each of kInstructionSets, whether the CPU has all that Highway lets the compiler use there.
std::array<bool, kInstructionSets.size()> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
#define HAS(feature) (__builtin_cpu_supports(feature) != 0)
  const bool avx2 = HAS("avx2") && HAS("fma") && HAS("bmi") && HAS("bmi2");
  const bool avx512 = avx2 && HAS("avx512f") && HAS("avx512cd") && HAS("avx512vl") &&
                      HAS("avx512dq") && HAS("avx512bw");
  const bool bf16 = avx512 && HAS("avx512bf16") && HAS("avx512vbmi") && HAS("avx512vbmi2") &&
                    HAS("avx512vnni") && HAS("avx512bitalg") && HAS("avx512vpopcntdq") &&
                    HAS("gfni") && HAS("vpclmulqdq");
#undef HAS
  return {bf16, avx512, avx2, true};
#else
  constexpr unsigned long kNeeded = HWCAP_AES | HWCAP_FPHP | HWCAP_ASIMDHP | HWCAP_ASIMDDP;
  constexpr unsigned long kBf16 = 1 << 14;  // HWCAP2_BF16, which the headers of glibc 2.28 lack.
  constexpr bool kIsCompiled = (HWY_TARGETS & HWY_NEON_BF16) != 0;  // Not before GCC 13.2.
  return {kIsCompiled && (getauxval(AT_HWCAP) & kNeeded) == kNeeded &&
              (getauxval(AT_HWCAP2) & kBf16) != 0,
          true};
#endif
}

const std::vector<size_t>& supported() {
  static const std::vector<size_t> sets = [] {
    const auto is_supported = detect();
    std::vector<size_t> found;
    for (size_t set = 0; set < is_supported.size(); ++set) {
      if (is_supported[set]) found.push_back(set);
    }
    return found;
  }();
  return sets;
}

std::atomic<size_t> selected = 0;

size_t index_of(std::string_view name) {
  std::string names;
  for (size_t index = 0; index < supported().size(); ++index) {
    if (name == kInstructionSets[supported()[index]]) return index;
    names += concat(index == 0 ? "" : ", ", kInstructionSets[supported()[index]]);
  }
  fail_value("instruction set is \"", name, "\"; expected one that this CPU has: ", names);
}

}  // namespace

size_t active_instruction_set() { return supported()[selected]; }

}  // namespace trueattn::cpu

const char* trueattn_cpu_instruction_set(int32_t index) {
  const auto& sets = trueattn::cpu::supported();
  if (index < 0 || static_cast<size_t>(index) >= sets.size()) return nullptr;
  return trueattn::cpu::kInstructionSets[sets[index]];
}

trueattn_status trueattn_select_cpu_instruction_set(const char* name) {
  return trueattn::guarded(
      [&] { trueattn::cpu::selected = name == nullptr ? 0 : trueattn::cpu::index_of(name); });
}
