#include "cuda/runtime/device.h"

#include "base/error.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/environment.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/nvrtc_search.h"

namespace trueattn::cuda {
namespace {

constexpr int kHopper = 90;
// Older ones serialise the warpgroup MMAs of the backward pass (their warning C7516).
constexpr int kOldestNvrtcForHopper = 12040;

bool portable_kernels_forced() { return is_switched_on("TRUEATTN_CUDA_PORTABLE"); }

std::string caveat(const DeviceProperties& device, const Nvrtc& nvrtc) {
  if (portable_kernels_forced()) return ", portable kernels forced";
  if (device.architecture == kHopper && !uses_hopper_kernels(device)) {
    return concat(", portable kernels only: the Hopper ones need NVRTC ",
                  cuda_version_text(kOldestNvrtcForHopper), " or later");
  }
  if (may_miscompile(nvrtc.version(), device.architecture)) {
    return ", but NVRTC before 13.2 Update 2 has a bug that can give wrong numbers on this GPU: "
           "install a newer one";
  }
  return "";
}

}  // namespace

const DeviceProperties& device_properties(int device_id) {
  return Gpu::with_id(device_id).properties();
}

std::string describe_device(int device_id) {
  Gpu& gpu = Gpu::with_id(device_id);
  const Nvrtc& nvrtc = gpu.compiler();
  return concat(gpu.properties().name, " (sm_", gpu.properties().architecture,
                "), driver for CUDA ", cuda_version_text(driver().version), ", NVRTC ",
                cuda_version_text(nvrtc.version()), " at ", nvrtc.path(),
                caveat(gpu.properties(), nvrtc));
}

bool uses_hopper_kernels(const DeviceProperties& device) {
  return device.architecture == kHopper && !portable_kernels_forced() &&
         Gpu::with_id(device.id).compiler().version() >= kOldestNvrtcForHopper;
}

}  // namespace trueattn::cuda
