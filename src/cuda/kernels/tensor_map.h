// The driver's CUtensorMap, for the parameters of kernels that use TMA copies.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::cuda {

struct alignas(64) TensorMap {
  u64 opaque[16];
};

}  // namespace trueattn::cuda
