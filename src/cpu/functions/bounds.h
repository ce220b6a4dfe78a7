// What a call's data tells about its functions' indices and tables.
#pragma once

#include "functions/lowering.h"

namespace trueattn::cpu {

// Whether `bounds_from_data` may tell more than the shapes do.
bool has_telling_data(const Problem& p);

// The result refers to `p`, whose sequences must have been read.
functions::Bounds bounds_from_data(const Problem& p);

}  // namespace trueattn::cpu
