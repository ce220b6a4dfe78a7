// Counts the passes that each family of kernels has served, so that users can see what runs.
#pragma once

#include "base/context.h"

namespace trueattn {

enum class KernelFamily { kCpuAttention, kCpuLayers, kCudaPortable, kCudaHopper, kCudaLayers };

// A call that only prepares does not count.
void count_call(KernelFamily family, const Context& context);

}  // namespace trueattn
