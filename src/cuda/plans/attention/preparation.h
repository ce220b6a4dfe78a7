// What either pass does before its main kernel: the tile summaries and the bias's aligned copy.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/plans/attention/main_kernel.h"

namespace trueattn::cuda {

class Preparation {
 public:
  // The mask's bits are kept if they fit half of `scratch_limit`.
  Preparation(const Problem& p, const MainKernel& kernel, i64 scratch_limit, Workspace& workspace);

  // As the main kernel is to see it.
  const Problem& problem() const { return parameters_.problem; }
  const TileSummaries& summaries() const { return summaries_; }

  // How much of the limit it took.
  i64 scratch_bytes() const { return scratch_bytes_; }

  void run(const Stream& stream) const;

 private:
  void plan_segments(Workspace& workspace);
  void plan_mask(i64 scratch_limit, Workspace& workspace);
  void plan_mask_function(i64 scratch_limit, Workspace& workspace);
  void summarize(const Stream& stream) const;
  void classify(const Stream& stream) const;

  SummarizeParameters parameters_{};
  ClassifyParameters of_function_{};
  TileSummaries summaries_{};  // With the mask function's kinds in place of the mask's.
  Operand unaligned_bias_{};
  i64 scratch_bytes_ = 0;
  size_t cleared_bytes_ = 0;  // From the segments' table on.
};

}  // namespace trueattn::cuda
