// Gradients that several tasks add to, and the turns that fix the order of the additions.
#pragma once

#include <atomic>
#include <climits>

#include "cpu/attention/passes.h"
#include "cpu/attention/unit.h"

namespace trueattn::cpu {

// Where the kernel puts a gradient: straight into the caller's tensor, or into full-precision sums
// that a last pass rounds.
class GradientSums {
 public:
  GradientSums() = default;

  static GradientSums direct(const Operand& gradient);
  // Sums of the given extents, which the last pass adds up further where `gradient` broadcasts.
  static GradientSums summed(const Operand& gradient, const Extents& extents, DType real,
                             Workspace& workspace);
  // For d_k, d_v and a d_bias with both token axes: summed, at its own shape, only if it is shared.
  static GradientSums as_needed(const Operand& gradient, const Extents& full, DType real,
                                Workspace& workspace);

  // A sum for each row of the scores, which the last pass adds up as `gradient` asks.
  static GradientSums of_rows(const Operand& gradient, const Problem& p, Workspace& workspace);

  bool wanted() const { return target_.present; }
  bool is_summed() const { return summed_; }
  const Operand& target() const { return target_; }

  void clear(const Context& context) const;
  void finish(const Problem& p, const Context& context) const;

 private:
  void add_up_sequences(const Problem& p, const Context& context) const;

  Operand gradient_{}, target_{};
  Operand unpacked_{};  // For packed sums: doubles in the gradient's shape.
  Extents extents_{};
  bool summed_ = false, in_place_ = false;
};

// The unit that adds to the same sums just before `unit` does, or -1 if there is none.
i64 previous_sharer(const Problem& p, i64 unit, const Operand& sums, bool shared_by_heads);

// How far the task of one unit and key tile has come, on its way from the last rows to the first.
struct alignas(16) Progress {
  std::atomic<int> d_q = 0;      // `down_to` the row tile whose d_q it has added to last.
  std::atomic<int> d_bias = 0;   // `down_to` the first query whose d_bias it has added to in full.
  std::atomic<int> d_pairs = 0;  // The same for the functions' arrays by pair.
  std::atomic<int> d_kv = 0;     // 1 once it has added to d_k and d_v.

  static int down_to(i64 index) { return static_cast<int>(INT_MAX - index); }
};

}  // namespace trueattn::cpu
