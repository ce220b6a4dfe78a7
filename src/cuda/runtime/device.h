// What launch plans may know about a GPU.
#pragma once

#include <string>

namespace trueattn::cuda {

struct DeviceProperties {
  int id;
  std::string name;
  int architecture;  // 86 for sm_86. At least 80.
  int multiprocessors;
  int shared_bytes_per_block;  // The most that one launch may ask for.
  int shared_bytes_per_multiprocessor;
  int l2_bytes;
};

// Loads the driver on first use, and needs no CUDA context. Throws if the GPU cannot be used.
const DeviceProperties& device_properties(int device_id);

// One line on the GPU, its driver and the compiler. Throws if any of them cannot be used.
std::string describe_device(int device_id);

// Whether this is an sm_90 GPU, and neither TRUEATTN_CUDA_PORTABLE nor an old compiler keeps it on
// the portable kernels.
bool uses_hopper_kernels(const DeviceProperties& device);

}  // namespace trueattn::cuda
