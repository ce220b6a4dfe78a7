// Conversions and approximate functions, out of line to keep a kernel's compile short.
#include <cfloat>
#include <cmath>

#include "instructions.h"

namespace trueattn::emulator {

u32 pack(DType type, float low, float high) {
  const auto narrow = [&](float x) -> u32 {
    if (std::isnan(x)) return 0x7fff;
    return type == DType::kBFloat16 ? float_to_bfloat16(x) : float_to_float16(x);
  };
  return narrow(low) | narrow(high) << 16;
}

float unpack(DType type, u16 bits) {
  return type == DType::kBFloat16 ? bfloat16_to_float(bits) : float16_to_float(bits);
}

float flush_subnormal(float x) { return std::fabs(x) < FLT_MIN ? std::copysign(0.0F, x) : x; }

float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

}  // namespace trueattn::emulator
