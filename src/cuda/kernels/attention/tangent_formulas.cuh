// The tangent passes' formulas, once, in the namespace of the device code.
#pragma once

#include "formulas/attention/tangent.h"

namespace trueattn::cuda {

#include "formulas/attention/tangent.inl"

}  // namespace trueattn::cuda
