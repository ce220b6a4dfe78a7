// Chooses among the copies of a kernel that Highway compiles, one for each instruction set.
//
// Only Highway's headers are used, so that libtrueattn has no library to carry or to clash with.
#pragma once

#include <array>

namespace trueattn::cpu {

enum class InstructionSet { kAvx512Bf16, kAvx512, kAvx2, kBaseline };

InstructionSet active_instruction_set();
const char* name_of(InstructionSet set);

template <class Function>
Function* choose_copy(const std::array<Function*, 4>& copies) {
  // A file may leave out a set that gains it nothing, and a build those below its baseline.
  int set = static_cast<int>(active_instruction_set());
  while (copies[set] == nullptr) ++set;
  return copies[set];
}

}  // namespace trueattn::cpu

// The active copy of HWY_NAMESPACE::function. For the HWY_ONCE part of a foreach_target.h file.
#define TRUEATTN_DISPATCH(function)                                                          \
  ::trueattn::cpu::choose_copy<decltype(HWY_STATIC_DISPATCH(function))>(                     \
      {HWY_CHOOSE_AVX3_ZEN4(function), HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), \
       &HWY_STATIC_DISPATCH(function)})
