// The buffers and launches of a call's score and mask functions, around its main kernel.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/plans/attention/functions/source.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

class Functions {
 public:
  // `gradients` is null in the forward pass. Without functions, nothing here does anything.
  Functions(const Problem& p, const Gradients* gradients, Workspace& workspace);
  Functions(const Functions&) = delete;
  Functions& operator=(const Functions&) = delete;

  // With the compiled functions, and the window that the mask implies.
  const Problem& problem() const { return p_; }

  // Whether `consume` reads the hidden tiles' dS too.
  bool sums_pairs() const;

  void begin(const Stream& stream) const;
  // Sums the shares of a slab's stored dS, and leaves there the bias's gradient.
  void consume(const Stream& stream, const StoredScoresParameters& stored) const;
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
  bool has_bias_gradient_ = false;
  functions::Plan plan_;
  FunctionSource source_;
  // Places in the memory. Gradients lie together from `first_sum_` on, so that one fill clears
  // them.
  std::vector<i64> arrays_, gradients_;
  i64 first_sum_ = 0, of_scores_ = 0, of_stages_ = 0;
  functions::Range span_{0, -1};  // Of the tables, for the score's loads.
  i64 window_ = 0;                // The tables' elements that the stages add to at a time.
};

}  // namespace trueattn::cuda
