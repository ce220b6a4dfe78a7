#include "cpu/dispatch.h"

#include <atomic>
#include <string_view>
#include <vector>

#include "core/error.h"

namespace trueattn::cpu {
namespace {

// Each list is what Highway lets the compiler use for that target.
std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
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
  if (bf16) sets.push_back(InstructionSet::kAvx512Bf16);
  if (avx512) sets.push_back(InstructionSet::kAvx512);
  if (avx2) sets.push_back(InstructionSet::kAvx2);
#endif
  sets.push_back(InstructionSet::kBaseline);
  return sets;
}

const std::vector<InstructionSet>& supported() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

std::atomic<size_t> selected = 0;

size_t index_of(std::string_view name) {
  std::string names;
  for (size_t index = 0; index < supported().size(); ++index) {
    if (name == name_of(supported()[index])) return index;
    names += concat(index == 0 ? "" : ", ", name_of(supported()[index]));
  }
  fail_value("instruction set is \"", name, "\"; expected one that this CPU has: ", names);
}

}  // namespace

InstructionSet active_instruction_set() { return supported()[selected]; }

const char* name_of(InstructionSet set) {
  constexpr std::array<const char*, 4> kNames = {"avx512-bf16", "avx512", "avx2", "baseline"};
  return kNames[static_cast<size_t>(set)];
}

}  // namespace trueattn::cpu

const char* trueattn_cpu_instruction_set(int32_t index) {
  const auto& sets = trueattn::cpu::supported();
  if (index < 0 || static_cast<size_t>(index) >= sets.size()) return nullptr;
  return trueattn::cpu::name_of(sets[index]);
}

trueattn_status trueattn_select_cpu_instruction_set(const char* name) {
  return trueattn::guarded(
      [&] { trueattn::cpu::selected = name == nullptr ? 0 : trueattn::cpu::index_of(name); });
}
