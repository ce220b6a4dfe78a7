#pragma once

#include "base/context.h"

namespace trueattn::cpu {

// Adds up one task's terms before they reach the shared ExactSums. The result depends on the order
// of the task's own terms alone.
class SumCache {
 public:
  explicit SumCache(Workspace& workspace);

  void begin(void* sums, DType real);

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
  void deliver(const Slot& slot) const;

  void* sums_ = nullptr;
  DType real_{};
  Slot* slots_;
  Slot** used_;
  int used_count_ = 0;
};

}  // namespace trueattn::cpu
