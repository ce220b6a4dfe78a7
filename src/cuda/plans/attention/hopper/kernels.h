// The main kernels for sm_90, on warpgroup MMAs and TMA copies.
#pragma once

#include "cuda/plans/attention/main_kernel.h"

namespace trueattn::cuda {

// These are null if the problem is one for the portable kernels.
std::unique_ptr<ForwardKernel> hopper_forward(const Problem& p, const DeviceProperties& device);
std::unique_ptr<BackwardKernel> hopper_backward(const Problem& p, const Gradients& gradients,
                                                const DeviceProperties& device);

}  // namespace trueattn::cuda
