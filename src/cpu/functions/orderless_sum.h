// Sums that any threads add to, in any order, with the same result.
#pragma once

#include <array>

#include "base/context.h"

namespace trueattn::cpu {

// Binned summation, after Demmel and Nguyen. A term is cut into digits at fixed binary places, and
// each of the three highest places that any term has reached keeps its exact total. That is at
// least 60 bits of the largest term, for up to 2^33 terms. All zeros is the empty sum.
class OrderlessSum {
 public:
  void add(double x);
  // Once all terms are in.
  double value() const;

 private:
  int lock_;
  int top_;  // The highest place.
  std::array<i64, 3> digits_;
};

// Adds up one task's terms before they reach the shared sums. The result depends on the order of
// the task's own terms alone.
class SumCache {
 public:
  explicit SumCache(Workspace& workspace);

  void begin(OrderlessSum* sums);

  void add(i64 index, double x) {
    Slot& slot = slots_[static_cast<u64>(index) * 0x9e3779b97f4a7c15U >> (64 - kBits)];
    if (slot.index != index) replace(slot, index);
    slot.sum += x;
  }

  void flush();

 private:
  static constexpr int kBits = 11;

  struct Slot {
    i64 index;  // -1 if it is unused.
    double sum;
  };

  void replace(Slot& slot, i64 index);

  OrderlessSum* sums_ = nullptr;
  Slot* slots_;
  Slot** used_;
  int used_count_ = 0;
};

}  // namespace trueattn::cpu
