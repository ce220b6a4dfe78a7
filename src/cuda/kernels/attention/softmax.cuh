// The online softmax of the forward pass, and the weights and their gradient in the backward pass.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/tiles/fragment.cuh"

namespace trueattn::cuda {

TRUEATTN_DEVICE float power_of_two(float x) { return ptx::fast_exp2(x); }
TRUEATTN_DEVICE double power_of_two(double x) { return ptx::exp2(x); }

// A row whose keys are all hidden so far has maximum -inf, and -inf minus -inf is NaN. Shifting by
// 0 keeps its weights at 0.
template <class Real>
TRUEATTN_DEVICE Real usable_shift(Real top) {
  return top == -infinity<Real>() ? 0 : top;
}

// A row's largest logit, and its sum of exp(logit - top).
template <class Real>
struct alignas(2 * sizeof(Real)) RowTotal {
  Real top, sum;
};

// The state of a thread's rows. If Settings::kRawScores it is given dot products, not logits: the
// scale is positive and joins log2(e), which saves an instruction for each score.
template <class Settings, int RowSlots>
class OnlineSoftmax {
 public:
  using Real = RealOf<Settings::kType>;

  TRUEATTN_DEVICE OnlineSoftmax() {
    repeat<RowSlots>([&](int r) {
      top_[r] = -infinity<Real>();
      sum_[r] = 0;
    });
  }

  // Turns a tile's scores into weights. What the earlier ones summed up needs `rescale`.
  template <class F>
  TRUEATTN_DEVICE void advance(F& scores, const Factors<Real>& factors) {
    repeat<RowSlots>([&](int r) {
      Real top = top_[r];
      repeat<F::kColumnSlots>([&](int c) { top = ptx::max(top, scores.at(r, c)); });
      top = ptx::max(top, ptx::shuffle_xor(top, 1));
      top = ptx::max(top, ptx::shuffle_xor(top, 2));
      const Real shift = usable_shift(top);
      decay_[r] = power_of_two((top_[r] - shift) * factors.exponent);
      top_[r] = top;
      Real sum = sum_[r] * decay_[r];
      repeat<F::kColumnSlots>([&](int c) {
        // Subtracting first cannot overflow, as one multiply-add would for huge scores.
        scores.at(r, c) = power_of_two((scores.at(r, c) - shift) * factors.exponent);
        sum += scores.at(r, c);
      });
      sum_[r] = sum;
    });
  }

  // Whether `rescale` would change anything in this warp. All lanes must call it.
  TRUEATTN_DEVICE bool has_decayed() const {
    bool decayed = false;
    repeat<RowSlots>([&](int r) { decayed |= decay_[r] != 1; });
    return ptx::warp_any(decayed);
  }

  template <class F>
  TRUEATTN_DEVICE void rescale(F& output) const {
    output.transform([&](Real x, int r) { return x * decay_[r]; });
  }

  // All lanes must call it.
  TRUEATTN_DEVICE RowTotal<Real> total(int r, const Factors<Real>& factors) const {
    Real sum = sum_[r];
    sum += ptx::shuffle_xor(sum, 1);
    sum += ptx::shuffle_xor(sum, 2);
    return {Settings::kRawScores ? top_[r] * factors.scale : top_[r], sum};
  }

 private:
  Real top_[RowSlots];
  Real sum_[RowSlots];  // Of this thread's columns.
  Real decay_[RowSlots];
};

// A row after its last key, with its sink.
template <class Real>
class FinishedRow {
 public:
  FinishedRow() = default;
  TRUEATTN_DEVICE FinishedRow(RowTotal<Real> keys, Real sink, const Factors<Real>& factors)
      : shift_(ptx::max(keys.top, sink)), sees_nothing_(keys.sum == 0) {
    const Real base = usable_shift(shift_);
    const Real carried = power_of_two((keys.top - base) * static_cast<Real>(kLog2E));
    const Real sum = keys.sum * carried + power_of_two((sink - base) * static_cast<Real>(kLog2E));
    log_sum_ = sum == 0 ? 0 : ptx::log(sum);
    weight_ = factors.keep_scale * carried / sum;
  }

  // The output, from the sum of weights times values.
  TRUEATTN_DEVICE Real normalize(Real x) const { return sees_nothing_ ? 0 : x * weight_; }

  // Good for `normalize` only. All lanes must call it.
  TRUEATTN_DEVICE FinishedRow of_lane(int lane) const {
    FinishedRow theirs{};
    theirs.weight_ = ptx::shuffle(weight_, lane);
    theirs.sees_nothing_ = ptx::shuffle(static_cast<int>(sees_nothing_), lane) != 0;
    return theirs;
  }

  // One thread for each row.
  TRUEATTN_DEVICE void store_statistics(const Outputs& outputs, const BatchIndex& b, int head,
                                        int query) const {
    if (outputs.lse.present) {
      ptx::store_global(element<Real>(outputs.lse, b, head, query), shift_ + log_sum_);
    }
    if (outputs.row_stats.present) {
      ptx::store_global(element<Real>(outputs.row_stats, b, head, query, 0), shift_);
      ptx::store_global(element<Real>(outputs.row_stats, b, head, query, 1), log_sum_);
    }
  }

 private:
  Real shift_, log_sum_, weight_;
  bool sees_nothing_;
};

template <class Real>
TRUEATTN_DEVICE Real sink_of(const Problem& p, const BatchIndex& b, int head) {
  return p.sinks.present ? p.sinks.real<Real>(b, head) : -infinity<Real>();
}

// The backward pass's weight before dropout, from a logit and its row's QueryFacts.
template <class Real>
TRUEATTN_DEVICE Real weight_of(Real logit, Real shift, Real log2_sum) {
  return power_of_two(ptx::fma(logit - shift, static_cast<Real>(kLog2E), -log2_sum));
}

// dS, from the weight before dropout and dO . v, which is to be 0 if the pair is dropped.
template <class Real>
TRUEATTN_DEVICE Real logit_gradient(Real weight, Real d_weight, Real row_term,
                                    const Factors<Real>& factors) {
  return weight * ptx::fma(d_weight, factors.keep_scale, -row_term);
}

}  // namespace trueattn::cuda
