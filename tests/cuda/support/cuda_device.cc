#include "support/cuda_device.h"

#include <cstdlib>
#include <memory>

#include "base/error.h"
#include "cuda/runtime/environment.h"
#include "cuda/runtime/gpu.h"
#include "cuda/runtime/kernel_sources.h"

namespace trueattn::testing {

void use_emulator() {
  // NOLINTBEGIN(concurrency-mt-unsafe): no other thread has started.
  setenv("TRUEATTN_CUDA_DRIVER", TRUEATTN_STAND_IN, 1);
  setenv("TRUEATTN_NVRTC", TRUEATTN_STAND_IN, 1);
  setenv("TRUEATTN_CACHE_DIR", "/dev/null", 1);
  // NOLINTEND(concurrency-mt-unsafe)
}

bool emulated() { return cuda::environment("TRUEATTN_CUDA_DRIVER") == TRUEATTN_STAND_IN; }

const std::vector<int>& gpu_ids() {
  static const std::vector<int> kIds = [] {
    int count = 0;
    call_driver("cuDeviceGetCount", &count);
    std::vector<int> usable;
    std::string reason;
    for (int id = 0; id < count; ++id) {
      try {
        cuda::describe_device(id);
        usable.push_back(id);
      } catch (const Error& error) {
        reason = error.what();
      }
    }
    if (usable.empty()) fail(TRUEATTN_UNAVAILABLE, reason);
    return usable;
  }();
  return kIds;
}

std::optional<int> gpu_with(int architecture) {
  for (const int id : gpu_ids()) {
    if (cuda::device_properties(id).architecture == architecture) return id;
  }
  return std::nullopt;
}

int gpu_for(uint64_t seed) { return gpu_ids()[seed % gpu_ids().size()]; }

CudaDevice::CudaDevice(int device_id) : id_(device_id) {
  // A stream that waits for the default one, on which uploads run.
  CudaDevice::with_context([&] { call_driver("cuStreamCreate", &stream_, 0U); });
}

CudaDevice::~CudaDevice() {
  CudaDevice::release();
  try {
    call_driver("cuStreamDestroy_v2", stream_);
  } catch (const Error&) {
    // After a kernel's fault, which has been reported, a real driver refuses everything.
  }
}

void CudaDevice::with_context(const std::function<void()>& action) const {
  call_driver("cuCtxPushCurrent_v2", cuda::Gpu::with_id(id_).primary_context());
  void* popped = nullptr;
  const std::unique_ptr<void*, int (*)(void**)> restore(&popped, cuda::driver().pop_context);
  action();
}

void* CudaDevice::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  void* address = nullptr;
  with_context([&] { call_driver("cuMemAlloc_v2", &address, bytes); });
  return allocations_.emplace_back(address);
}

void* CudaDevice::upload(const void* host, size_t bytes) {
  void* address = allocate(bytes);
  if (bytes > 0) with_context([&] { call_driver("cuMemcpyHtoD_v2", address, host, bytes); });
  return address;
}

void CudaDevice::download(void* host, const void* device, size_t bytes) {
  with_context([&] {
    call_driver("cuCtxSynchronize");
    if (bytes > 0) call_driver("cuMemcpyDtoH_v2", host, device, bytes);
  });
}

void CudaDevice::release() {
  if (allocations_.empty()) return;
  try {
    with_context([&] {
      call_driver("cuCtxSynchronize");
      for (void* address : allocations_) call_driver("cuMemFree_v2", address);
    });
  } catch (const Error&) {
    // Destructors call this, and a download has reported the fault.
  }
  allocations_.clear();
}

void CudaDevice::run_source(const std::string& source, Shape shape, const void* parameters,
                            size_t bytes) {
  const cuda::Kernel kernel("test.cuh", "test", shape.threads);
  std::vector<cuda::EmbeddedFile> files = {{kernel.file(), source.c_str()}};
  files.insert(files.end(), cuda::kernel_sources().begin(), cuda::kernel_sources().end());
  cuda::Gpu& gpu = cuda::Gpu::with_id(id_);
  const cuda::Nvrtc& nvrtc = gpu.compiler();
  const cuda::Program program = cuda::with_headers(kernel.source(bytes), files);
  const std::string cubin = nvrtc.compile(program, nvrtc.options(architecture())).cubin;
  with_context([&] {
    void* argument = const_cast<void*>(parameters);
    call_driver("cuLaunchKernel", gpu.load(kernel, cubin), shape.blocks, 1, 1, shape.threads, 1, 1,
                shape.shared_bytes, stream_, &argument, static_cast<void**>(nullptr));
    call_driver("cuCtxSynchronize");
  });
}

}  // namespace trueattn::testing
