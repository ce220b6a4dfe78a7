// Where Hopper's instructions find 16-bit elements in shared memory.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::emulator {

// The unit that swizzles move and that TMA reads and writes.
constexpr u32 kPieceBytes = 16;

// `width` is 0, 32, 64 or 128 bytes.
inline u32 swizzled(u32 address, u32 width) {
  return width == 0 ? address : address ^ ((address >> 7 & (width / kPieceBytes - 1)) << 4);
}

// An operand of a warpgroup MMA.
class Descriptor {
 public:
  static constexpr u64 kKnownBits = 0xc0003fff3fff3fffULL;

  Descriptor(u64 bits, bool transposed)
      : start_(field(bits)),
        leading_(field(bits >> 16)),
        stride_(field(bits >> 32)),
        width_(bits >> 62 == 0 ? 0 : 256U >> (bits >> 62)),
        transposed_(transposed) {}

  // n is A's row or B's column, and k is below 16.
  u32 address(u32 n, u32 k) const { return swizzled(start_ + offset(n, k), width_); }

 private:
  static u32 field(u64 bits) { return static_cast<u32>(bits & 0x3fff) << 4; }

  u32 offset(u32 n, u32 k) const {
    if (width_ == 0) {
      const u32 within = transposed_ ? k % 8 * 16 + n % 8 * 2 : n % 8 * 16 + k % 8 * 2;
      return n / 8 * stride_ + k / 8 * leading_ + within;
    }
    if (!transposed_) return n / 8 * stride_ + n % 8 * width_ + k * 2;
    return n * 2 / width_ * leading_ + k / 8 * stride_ + k % 8 * width_ + n * 2 % width_;
  }

  u32 start_, leading_, stride_, width_;
  bool transposed_;
};

}  // namespace trueattn::emulator
