// Whether the kernels can move an operand in vectors of 16 bytes.
#pragma once

#include "attention/extents.h"

namespace trueattn::cuda {

inline int piece_elements(DType type) { return 16 / size_of(type); }

// Whether its last axis is contiguous and all other strides are multiples of 16 bytes.
bool has_vector_strides(const Operand& operand);

// Whether it is absent, or has such strides and starts on 16 bytes.
bool reads_by_vector(const Operand& operand);

// The same, and rows of `columns` are whole pieces of 16 bytes.
bool writes_by_vector(const Operand& operand, int columns);

}  // namespace trueattn::cuda
