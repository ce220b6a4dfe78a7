// What the process keeps for one GPU: its primary context, its compiler and its loaded kernels.
#pragma once

#include <mutex>
#include <optional>
#include <shared_mutex>
#include <string>
#include <unordered_map>

#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel.h"
#include "cuda/runtime/nvrtc.h"

namespace trueattn::cuda {

// All of it may be used by any thread. A step that throws is tried again by the next call.
class Gpu {
 public:
  // Never destroyed: at exit the driver may be gone, and other threads may still be running.
  static Gpu& with_id(int device_id);

  const DeviceProperties& properties() const { return properties_; }
  int handle() const { return handle_; }  // The CUdevice.

  void* primary_context();
  const Nvrtc& compiler();

  // The CUfunction in the current context, which has the id `context_id`.
  void* function(const Kernel& kernel, size_t parameter_bytes, u64 context_id);

  // A new CUfunction in the current context.
  void* load(const Kernel& kernel, const std::string& cubin) const;

 private:
  struct Variant {
    // Held while compiling, so that only threads that need this variant wait for it.
    std::mutex mutex;
    std::string cubin;
    // By context id, which unlike a context's address is not reused after a reset.
    std::unordered_map<u64, void*> functions;
  };

  explicit Gpu(int device_id);

  Variant& variant_of(const Kernel& kernel);
  std::string build(const Kernel& kernel, size_t parameter_bytes);

  int handle_ = 0;
  DeviceProperties properties_{};
  std::mutex context_mutex_;
  void* primary_context_ = nullptr;
  std::mutex compiler_mutex_;
  std::optional<Nvrtc> compiler_;
  std::shared_mutex variants_mutex_;
  std::unordered_map<std::string, Variant> variants_;
};

}  // namespace trueattn::cuda
