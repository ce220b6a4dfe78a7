#include "cuda/device.h"

#include "core/error.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/environment.h"
#include "cuda/runtime/gpu.h"

namespace trueattn::cuda {

const DeviceProperties& device_properties(int device_id) {
  return Gpu::with_id(device_id).properties();
}

std::string describe_device(int device_id) {
  Gpu& gpu = Gpu::with_id(device_id);
  const Nvrtc& nvrtc = gpu.compiler();
  return concat(gpu.properties().name, " (sm_", gpu.properties().architecture,
                "), driver for CUDA ", cuda_version_text(driver().version), ", NVRTC ",
                cuda_version_text(nvrtc.version()), " at ", nvrtc.path(),
                portable_kernels_forced() ? ", portable kernels forced" : "");
}

bool portable_kernels_forced() {
  const std::string_view value = environment("TRUEATTN_CUDA_PORTABLE");
  return !value.empty() && value != "0";
}

}  // namespace trueattn::cuda
