#include "cpu/functions/orderless_sum.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <thread>

namespace trueattn::cpu {
namespace {

constexpr int kDigitBits = 30, kFractionBits = 52;
// A sum that is not finite has this for its top, and in its first digit a bit for each sign.
constexpr int kNotFinite = 1 << 20;

}  // namespace

void OrderlessSum::add(double x) {
  const auto bits = bits_as<u64>(x);
  const auto exponent = static_cast<int>(bits >> kFractionBits & 0x7ff);
  if (exponent == 0) return;
  const int top = std::isfinite(x) ? (exponent + kFractionBits) / kDigitBits : kNotFinite;
  const std::atomic_ref lock(lock_);
  while (lock.exchange(1, std::memory_order_acquire) != 0) std::this_thread::yield();
  for (int shift = lesser(top - top_, 3); shift > 0; --shift) digits_ = {0, digits_[0], digits_[1]};
  top_ = greater(top_, top);
  if (top == kNotFinite) {
    digits_[0] |= (x < 0 ? 0 : 1) | (x > 0 ? 0 : 2);
  } else {
    constexpr u64 kOne = u64{1} << kFractionBits;
    const auto aligned = static_cast<unsigned __int128>(bits % kOne + kOne)
                         << (exponent - (top - 2) * kDigitBits);
    for (int own = 0; own + top_ - top < 3; ++own) {
      const auto digit =
          static_cast<i64>(aligned >> (2 - own) * kDigitBits & ((1 << kDigitBits) - 1));
      digits_[own + top_ - top] += x < 0 ? -digit : digit;
    }
  }
  lock.store(0, std::memory_order_release);
}

double OrderlessSum::value() const {
  if (top_ == kNotFinite) return digits_[0] == 3 ? NAN : digits_[0] == 1 ? HUGE_VAL : -HUGE_VAL;
  __int128 total = 0;
  for (const i64 digit : digits_) total = total * (1 << kDigitBits) + digit;
  constexpr int kBias = 1023;
  return total == 0 ? 0
                    : std::ldexp(static_cast<double>(total),
                                 (top_ - 2) * kDigitBits - kBias - kFractionBits);
}

SumCache::SumCache(Workspace& workspace)
    : slots_(workspace.take<Slot>(1 << kBits)), used_(workspace.take<Slot*>(1 << kBits)) {}

void SumCache::begin(OrderlessSum* sums) {
  sums_ = sums;
  std::fill_n(slots_, 1 << kBits, Slot{-1, 0});
}

void SumCache::replace(Slot& slot, i64 index) {
  if (slot.index < 0) {
    used_[used_count_++] = &slot;
  } else {
    sums_[slot.index].add(slot.sum);
  }
  slot = {index, 0};
}

void SumCache::flush() {
  for (; used_count_ > 0; --used_count_) {
    Slot& slot = *used_[used_count_ - 1];
    sums_[slot.index].add(slot.sum);
    slot.index = -1;
  }
}

}  // namespace trueattn::cpu
