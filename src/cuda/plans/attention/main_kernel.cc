#include "cuda/plans/attention/main_kernel.h"

#include "cuda/plans/attention/hopper/kernels.h"

namespace trueattn::cuda {

std::unique_ptr<ForwardKernel> choose_forward(const Problem& p, const Outputs& outputs,
                                              const DeviceProperties& device) {
  auto kernel = uses_hopper_kernels(device) ? hopper_forward(p, device) : nullptr;
  return kernel ? std::move(kernel) : portable_forward(p, outputs, device);
}

std::unique_ptr<BackwardKernel> choose_backward(const Problem& p, const Gradients& gradients,
                                                const DeviceProperties& device) {
  auto kernel = uses_hopper_kernels(device) ? hopper_backward(p, gradients, device) : nullptr;
  return kernel ? std::move(kernel) : portable_backward(p, gradients, device);
}

}  // namespace trueattn::cuda
