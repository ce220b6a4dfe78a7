// The CUDA back end of attention.
#pragma once

#include "attention/backend.h"

namespace trueattn::cuda {

const AttentionBackend& attention_backend();

}  // namespace trueattn::cuda
