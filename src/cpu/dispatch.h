// Chooses among the copies of a kernel that Highway compiles, one for each instruction set.
//
// Only Highway's headers are used, so that libtrueattn has no library to carry or to clash with.
#pragma once

#include <array>
#include <cstddef>

// The copies of HWY_NAMESPACE::function, best first. cmake/VectorKernels.cmake compiles them.
#if defined(__x86_64__)
#define TRUEATTN_INSTRUCTION_SETS "avx512-bf16", "avx512", "avx2", "baseline"
#define TRUEATTN_BF16_COPY(function) HWY_CHOOSE_AVX3_ZEN4(function)
#define TRUEATTN_GENERAL_COPIES(function) \
  HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), &HWY_STATIC_DISPATCH(function)
#else
#define TRUEATTN_INSTRUCTION_SETS "neon-bf16", "baseline"
#define TRUEATTN_BF16_COPY(function) HWY_CHOOSE_NEON_BF16(function)
#define TRUEATTN_GENERAL_COPIES(function) &HWY_STATIC_DISPATCH(function)
#endif

namespace trueattn::cpu {

inline constexpr std::array kInstructionSets = {TRUEATTN_INSTRUCTION_SETS};

// An index into kInstructionSets.
size_t active_instruction_set();

template <class Function>
Function* choose_copy(const std::array<Function*, kInstructionSets.size()>& copies) {
  // A file may leave out a set that gains it nothing.
  size_t set = active_instruction_set();
  while (copies[set] == nullptr) ++set;
  return copies[set];
}

}  // namespace trueattn::cpu

// The active copy of a function, for the HWY_ONCE part of a foreach_target.h file. The copy with
// bfloat16 dot products serves no other type.
#define TRUEATTN_DISPATCH_PRODUCTS(is_bfloat16, function)                \
  ::trueattn::cpu::choose_copy<decltype(HWY_STATIC_DISPATCH(function))>( \
      {(is_bfloat16) ? TRUEATTN_BF16_COPY(function) : nullptr, TRUEATTN_GENERAL_COPIES(function)})
#define TRUEATTN_DISPATCH(function) TRUEATTN_DISPATCH_PRODUCTS(false, function)
