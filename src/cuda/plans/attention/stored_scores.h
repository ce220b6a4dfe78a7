// The stored dS of a backward pass: where it goes, in which slabs, and what is made from it.
#pragma once

#include "cuda/kernels/attention/d_q_layout.h"
#include "cuda/plans/attention/functions/functions.h"
#include "cuda/plans/attention/main_kernel.h"
#include "cuda/plans/attention/slabs.h"

namespace trueattn::cuda {

class StoredScores {
 public:
  // The problem has queries and keys.
  StoredScores(const Problem& p, const Derivatives& derivatives, const BackwardKernel& kernel,
               const DeviceProperties& device, i64 scratch_bytes, Workspace& workspace);

  const Slabs& slabs() const { return slabs_; }

  // Each is absent if it is not needed.
  const Operand& d_scores() const { return d_scores_; }
  const Operand& scores() const { return scores_; }

  const std::array<Operand, ShareWeight::kCount>& share_weights() const { return share_weights_; }

  // After the main kernel's launch with these arguments.
  void consume(const Stream& stream, const BackwardArguments& arguments,
               const Functions& functions) const;

 private:
  void zero_hidden(const Stream& stream, BackwardArguments arguments, const Operand& scores) const;
  void make_d_q(const Stream& stream, const BackwardArguments& arguments) const;
  void sum_d_bias(const Stream& stream, const BackwardArguments& arguments) const;

  Slabs slabs_;
  Operand d_scores_{}, scores_{};
  std::array<Operand, ShareWeight::kCount> share_weights_{};
  bool sums_d_bias_ = false;
  Operand partial_d_bias_{};
  int d_q_slices_ = 0, d_q_slice_columns_ = 0;
  DqAccumulator d_q_accumulator_{};
};

}  // namespace trueattn::cuda
