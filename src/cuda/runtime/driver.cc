#include "cuda/runtime/driver.h"

#include "base/error.h"
#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

constexpr int kOldestDriver = 12000;

SharedLibrary open_driver(const std::string& name) {
  try {
    return SharedLibrary(name);
  } catch (const Error& error) {
    fail(TRUEATTN_UNAVAILABLE, "the NVIDIA driver was not found (", error.what(),
         "). Install release 525 or later, and in a container pass the GPUs in (docker run --gpus "
         "all); or use CPU tensors");
  }
}

}  // namespace

std::string cuda_version_text(int version) {
  return concat(version / 1000, ".", version % 1000 / 10);
}

std::string Driver::error_text(int result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (error_name(result, &name) != cu::kSuccess || error_string(result, &meaning) != cu::kSuccess) {
    return concat("CUDA error ", result);
  }
  return concat(name, ": ", meaning);
}

void Driver::fail_with(int result, const std::string& action) const {
  fail(result == cu::kOutOfMemory ? TRUEATTN_OUT_OF_MEMORY : TRUEATTN_DEVICE_ERROR,
       "the CUDA driver failed to ", action, " (", error_text(result), ")");
}

Driver load_driver(const std::string& name) {
  const SharedLibrary library = open_driver(name);
  int (*read_version)(int*) = library.symbol("cuDriverGetVersion");
  int version = 0;
  if (read_version(&version) != cu::kSuccess) {
    fail(TRUEATTN_UNAVAILABLE, library.path(),
         " is not a working NVIDIA driver. If it is the toolkit's stub, take its folder out of "
         "LD_LIBRARY_PATH");
  }
  if (version < kOldestDriver) {
    fail(TRUEATTN_UNAVAILABLE, "the NVIDIA driver supports CUDA ", cuda_version_text(version),
         "; expected 12.0 or later. Install release 525 or later");
  }
  const Driver result{library, version};
  const int status = result.init(0);
  if (status != cu::kSuccess) {
    fail(TRUEATTN_UNAVAILABLE,
         status == cu::kNoDevice ? "no GPU is visible" : "the NVIDIA driver did not start", " (",
         result.error_text(status), "). Check nvidia-smi and CUDA_VISIBLE_DEVICES");
  }
  return result;
}

const Driver& driver() {
  static const Driver loaded = [] {
    const std::string chosen(environment("TRUEATTN_CUDA_DRIVER"));
    return load_driver(chosen.empty() ? "libcuda.so.1" : chosen);
  }();
  return loaded;
}

}  // namespace trueattn::cuda
