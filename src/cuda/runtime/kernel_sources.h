// The source that kernels are compiled from.
#pragma once

#include "cuda/runtime/program.h"

namespace trueattn::cuda {

// The embedded files; or, for tuning with no build, those in the folder that TRUEATTN_CUDA_SOURCES
// names, a copy of src/. That folder is read once.
std::span<const EmbeddedFile> kernel_sources();

// By the names under which they are included. Throws if a .h file differs from the embedded one:
// the host compiled that too, and the two sides would disagree on a layout.
std::map<std::string, std::string> read_kernel_sources(const std::string& folder);

}  // namespace trueattn::cuda
