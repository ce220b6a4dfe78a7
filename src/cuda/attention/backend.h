// The CUDA back end of attention.
#pragma once

#include "core/backend.h"

namespace trueattn::cuda {

const AttentionBackend& attention_backend();

// The most bytes of workspace that grow with T x S, a copy of the bias aside.
constexpr i64 kScratchLimit = i64{256} << 20;

// Lets tests reach with small problems what only large ones would. Applies to the calling thread.
void limit_scratch(i64 bytes);

}  // namespace trueattn::cuda
