// The buffers and launches of a call's score and mask functions, around its main kernel.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/plans/attention/functions/source.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

class Functions {
 public:
  // Without functions, nothing here does anything.
  Functions(const Problem& p, const Derivatives& derivatives, Workspace& workspace);
  Functions(const Functions&) = delete;
  Functions& operator=(const Functions&) = delete;

  // With the compiled functions, and the window that the mask implies.
  const Problem& problem() const { return p_; }

  // Whether `consume` reads the hidden tiles' dS too.
  bool sums_pairs() const;

  void begin(const Stream& stream) const;
  // Sums a slab's shares, given its stored dS for each ShareWeight, and leaves the bias's gradient
  // in `stored`'s.
  void consume(const Stream& stream, const StoredScoresParameters& stored,
               std::span<const Operand> weights) const;
  // After the last slab: writes the tables' gradient.
  void finish(const Stream& stream) const;

 private:
  void take_memory(Workspace& workspace);
  Kernel kernel(const char* file, const char* entry) const;
  void launch_over(const Stream& stream, const Kernel& kernel, size_t stage,
                   const ShareTarget& share) const;
  ShareTarget target_of(int number, const functions::Share& share) const;

  Problem p_;
  Operand d_tables_{};
  bool owes_bias_its_slope_ = false;  // A tangent pass's kernel applies that itself.
  functions::Plan plan_;
  FunctionSource source_;
  // Places in the memory. Gradients lie together from `first_sum_` on, so that one fill clears
  // them.
  std::vector<i64> arrays_, gradients_;
  i64 first_sum_ = 0, of_scores_ = 0, of_stages_ = 0;
  functions::Range span_{0, -1};  // Of the tables, for the score's loads.
  i64 window_ = 0;                // The tables' elements that the stages add to at a time.
};

// `type` is q's.
void round_exact_sums(const Stream& stream, DType type, const TableGradientParameters& sums);

}  // namespace trueattn::cuda
