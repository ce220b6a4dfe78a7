// Finds an NVRTC that suits the driver and the GPU.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/nvrtc.h"

namespace trueattn::cuda {

// Paths of the shared libraries in this process.
std::vector<std::string> loaded_libraries();

// Names to open, best first: TRUEATTN_NVRTC alone if it is set; otherwise what is among or beside
// the `loaded` libraries, in the wheels that were installed with them, and in toolkits.
std::vector<std::string> nvrtc_candidates(const std::vector<std::string>& loaded);

// NVRTC from 12.8 to 13.2 Update 1 may leave registers stale where threads reconverge (NVIDIA's bug
// 6111901). Its fix changes our kernels from sm_100 on. NVRTC does not tell its update's number.
bool may_miscompile(int nvrtc_version, int architecture);

// The first candidate that will do, but for one that may miscompile: then the newest. Throws a
// message that says why none did, and what to install.
Nvrtc choose_nvrtc(const std::vector<std::string>& candidates, int driver_version,
                   int architecture);

}  // namespace trueattn::cuda
