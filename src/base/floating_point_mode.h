#pragma once

#include "formulas/scalar.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "trueattn needs an x86-64 or AArch64 processor"
#endif

namespace trueattn {

// Rounds to nearest and masks all traps while it lives.
class FloatingPointMode {
 public:
  explicit FloatingPointMode(bool flush_subnormals = false) : saved_(read()) {
    write(flush_subnormals ? kDefault | kFlush : kDefault);
  }
  FloatingPointMode(const FloatingPointMode&) = delete;
  FloatingPointMode& operator=(const FloatingPointMode&) = delete;
  ~FloatingPointMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr u64 kDefault = 0x1f80;
  static constexpr u64 kFlush = 0x8040;
  static u64 read() { return _mm_getcsr(); }
  static void write(u64 control) { _mm_setcsr(static_cast<u32>(control)); }
#else
  static constexpr u64 kDefault = 0;
  static constexpr u64 kFlush = 1 << 24;
  static u64 read() {
    u64 control = 0;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(u64 control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#endif

  u64 saved_;
};

}  // namespace trueattn
