#include "cuda/attention/main_kernel.h"

namespace trueattn::cuda {

std::unique_ptr<ForwardKernel> choose_forward(const Problem& p, const Outputs& outputs,
                                              const DeviceProperties& device) {
  return portable_forward(p, outputs, device);
}

std::unique_ptr<BackwardKernel> choose_backward(const Problem& p, const Gradients& gradients,
                                                const DeviceProperties& device) {
  return portable_backward(p, gradients, device);
}

}  // namespace trueattn::cuda
