#include "cuda/plans/attention/main_kernel.h"

#include "cuda/plans/attention/hopper/kernels.h"

namespace trueattn::cuda {

std::unique_ptr<ForwardKernel> choose_forward(const Problem& p, const DeviceProperties& device) {
  auto kernel = uses_hopper_kernels(device) ? hopper_forward(p, device) : nullptr;
  return kernel ? std::move(kernel) : portable_forward(p, device);
}

std::unique_ptr<BackwardKernel> choose_backward(const Problem& p, const Derivatives& derivatives,
                                                const DeviceProperties& device) {
  const Gradients& gradients = *derivatives.gradients;
  const bool is_usual = derivatives.order() == 0 && !gradients.d_alibi_slopes.present;
  auto kernel =
      is_usual && uses_hopper_kernels(device) ? hopper_backward(p, gradients, device) : nullptr;
  return kernel ? std::move(kernel) : portable_backward(p, derivatives, device);
}

}  // namespace trueattn::cuda
