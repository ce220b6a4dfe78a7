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
TRUEATTN_DEVICE Real usable_shift(Real row_max) {
  return row_max == -infinity<Real>() ? 0 : row_max;
}

// A row's largest logit, and its sum of exp(logit - row_max).
template <class Real>
struct alignas(2 * sizeof(Real)) RowTotal {
  Real row_max, sum;
};

// Adds a chunk of keys, folded from the empty state, to a row's total. A whole pass and decoding
// both add their chunks so, in ascending order, and therefore round alike.
template <class Real>
class ChunkMerge {
 public:
  TRUEATTN_DEVICE ChunkMerge(RowTotal<Real>& total, RowTotal<Real> chunk) : empty_(chunk.sum == 0) {
    const Real row_max = ptx::max(total.row_max, chunk.row_max);
    const Real shift = usable_shift(row_max);
    of_total_ = power_of_two((total.row_max - shift) * static_cast<Real>(kLog2E));
    of_chunk_ = power_of_two((chunk.row_max - shift) * static_cast<Real>(kLog2E));
    total = {row_max, add(total.sum, chunk.sum)};
  }

  // For an element of the output. That of an empty chunk may hold anything.
  TRUEATTN_DEVICE Real add(Real total, Real chunk) const {
    return empty_ ? total : ptx::fma(chunk, of_chunk_, total * of_total_);
  }

 private:
  Real of_total_, of_chunk_;
  bool empty_;
};

// The state of a thread's rows. If Settings::kRawScores it is given dot products, not logits: the
// scale is positive and joins log2(e), which saves an instruction for each score.
template <class Settings, int RowSlots>
class OnlineSoftmax {
 public:
  using Real = RealOf<Settings::kType>;

  TRUEATTN_DEVICE OnlineSoftmax() {
    repeat<RowSlots>([&](int r) {
      row_max_[r] = -infinity<Real>();
      sum_[r] = 0;
    });
  }

  // Turns a tile's scores into weights. What the earlier ones summed up needs `rescale`.
  template <class F>
  TRUEATTN_DEVICE void advance(F& scores, const Scales<Real>& scales) {
    repeat<RowSlots>([&](int r) {
      Real row_max = row_max_[r];
      repeat<F::kColumnSlots>([&](int c) { row_max = ptx::max(row_max, scores.at(r, c)); });
      row_max = ptx::max(row_max, ptx::shuffle_xor(row_max, 1));
      row_max = ptx::max(row_max, ptx::shuffle_xor(row_max, 2));
      const Real shift = usable_shift(row_max);
      decay_[r] = power_of_two((row_max_[r] - shift) * scales.exponent);
      row_max_[r] = row_max;
      Real sum = sum_[r] * decay_[r];
      repeat<F::kColumnSlots>([&](int c) {
        // Subtracting first cannot overflow, as one multiply-add would for huge scores.
        scores.at(r, c) = power_of_two((scores.at(r, c) - shift) * scales.exponent);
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
  TRUEATTN_DEVICE RowTotal<Real> total(int r, const Scales<Real>& scales) const {
    Real sum = sum_[r];
    sum += ptx::shuffle_xor(sum, 1);
    sum += ptx::shuffle_xor(sum, 2);
    return {Settings::kRawScores ? row_max_[r] * scales.scale : row_max_[r], sum};
  }

 private:
  Real row_max_[RowSlots];
  Real sum_[RowSlots];  // Of this thread's columns.
  Real decay_[RowSlots];
};

// A row after its last key, with its sink.
template <class Real>
class FinishedRow {
 public:
  FinishedRow() = default;
  TRUEATTN_DEVICE FinishedRow(RowTotal<Real> keys, Real sink, const Scales<Real>& scales)
      : row_max_(ptx::max(keys.row_max, sink)), sees_nothing_(keys.sum == 0) {
    const Real base = usable_shift(row_max_);
    const Real carried = power_of_two((keys.row_max - base) * static_cast<Real>(kLog2E));
    const Real sum = keys.sum * carried + power_of_two((sink - base) * static_cast<Real>(kLog2E));
    log_sum_ = sum == 0 ? 0 : ptx::log(sum);
    weight_ = scales.keep_scale * carried / sum;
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
  TRUEATTN_DEVICE void store_statistics(const Outputs& outputs, const Entry& b, int head,
                                        int query) const {
    if (outputs.lse.present) {
      ptx::store_global(element<Real>(outputs.lse, b, head, query), row_max_ + log_sum_);
    }
    if (outputs.row_stats.present) {
      ptx::store_global(element<Real>(outputs.row_stats, b, head, query, 0), row_max_);
      ptx::store_global(element<Real>(outputs.row_stats, b, head, query, 1), log_sum_);
    }
  }

 private:
  Real row_max_, log_sum_, weight_;
  bool sees_nothing_;
};

template <class Real>
TRUEATTN_DEVICE Real sink_of(const Problem& p, const BatchIndex& b, int head) {
  return p.sinks.present ? p.sinks.real<Real>(b, head) : -infinity<Real>();
}

// What the forward pass kept of a row, as later passes use it.
template <class Real>
struct RowStatistics {
  Real shift = 0, log2_sum = infinity<Real>();  // These give no weight to anything.
  bool has_logits = false;

  RowStatistics() = default;
  TRUEATTN_DEVICE RowStatistics(const Operand& row_stats, const Entry& b, int head, int query) {
    if (query >= b.queries.count) return;
    const Real row_max = *element<Real>(row_stats, b, head, query, 0);
    const Real log_sum = *element<Real>(row_stats, b, head, query, 1);
    has_logits = row_max != -infinity<Real>() || log_sum != log_sum;
    if (!has_logits) return;
    shift = usable_shift(row_max);
    log2_sum = log_sum * static_cast<Real>(kLog2E);
  }
};

// The backward pass's weight before dropout, from a logit and its row's QueryInfo.
template <class Real>
TRUEATTN_DEVICE Real weight_of(Real logit, Real shift, Real log2_sum) {
  return power_of_two(ptx::fma(logit - shift, static_cast<Real>(kLog2E), -log2_sum));
}

// dS, from the weight before dropout and dO . v, which is to be 0 if the pair is dropped.
template <class Real>
TRUEATTN_DEVICE Real logit_gradient(Real weight, Real d_weight, Real row_term,
                                    const Scales<Real>& scales) {
  return weight * ptx::fma(d_weight, scales.keep_scale, -row_term);
}

}  // namespace trueattn::cuda
