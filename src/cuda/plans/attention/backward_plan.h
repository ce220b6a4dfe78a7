// The buffers and launches of a backward pass, or of its tangent.
#pragma once

#include <optional>

#include "attention/extents.h"
#include "cuda/plans/attention/preparation.h"
#include "cuda/plans/attention/stored_scores.h"

namespace trueattn::cuda {

class BackwardPlan {
 public:
  // The problem has at least one query.
  BackwardPlan(const Functions& functions, const Outputs& outputs, const Derivatives& derivatives,
               std::unique_ptr<BackwardKernel> kernel, const DeviceProperties& device,
               i64 scratch_limit, Workspace& workspace);

  void run(const Stream& stream) const;

 private:
  void plan_row_terms(const Outputs& outputs, Workspace& workspace);
  void plan_turns(Workspace& workspace);
  Extents d_slope_extents() const;
  void run_row_terms(const Stream& stream) const;
  void run_main_kernel(const Stream& stream) const;

  const Functions& functions_;
  std::unique_ptr<BackwardKernel> kernel_;
  Preparation preparation_;
  BackwardArguments arguments_{};
  std::optional<BackwardTangentArguments> tangents_;
  RowTermsParameters row_terms_{};
  size_t semaphore_bytes_ = 0;          // From the ticket counter on.
  std::optional<StoredScores> scores_;  // Absent if the main kernel has nothing to do.
};

}  // namespace trueattn::cuda
