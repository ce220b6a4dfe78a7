#include "cpu/functions/sum_cache.h"

#include <algorithm>
#include <atomic>

#include "formulas/functions/exact_sum.h"

namespace trueattn::cpu {

SumCache::SumCache(Workspace& workspace)
    : slots_(workspace.take<Slot>(1 << kBits)), used_(workspace.take<Slot*>(1 << kBits)) {}

void SumCache::begin(void* sums, DType real) {
  real_ = real;
  sums_ = sums;
  std::fill_n(slots_, 1 << kBits, Slot{-1, 0});
}

void SumCache::deliver(const Slot& slot) const {
  const auto add_to = [](i64* digit, i64 term) {
    std::atomic_ref(*digit).fetch_add(term, std::memory_order_relaxed);
  };
  if (real_ == DType::kFloat64) {
    static_cast<ExactSum<double>*>(sums_)[slot.index].add(slot.sum, add_to);
  } else {
    static_cast<ExactSum<float>*>(sums_)[slot.index].add(static_cast<float>(slot.sum), add_to);
  }
}

void SumCache::replace(Slot& slot, i64 index) {
  if (slot.index < 0) {
    used_[used_count_++] = &slot;
  } else {
    deliver(slot);
  }
  slot = {index, 0};
}

void SumCache::flush() {
  for (; used_count_ > 0; --used_count_) {
    Slot& slot = *used_[used_count_ - 1];
    deliver(slot);
    slot.index = -1;
  }
}

}  // namespace trueattn::cpu
