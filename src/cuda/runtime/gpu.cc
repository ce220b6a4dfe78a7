#include "cuda/runtime/gpu.h"

#include <array>
#include <atomic>
#include <vector>

#include "base/error.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel_sources.h"
#include "cuda/runtime/nvrtc_search.h"

namespace trueattn::cuda {
namespace {

constexpr int kOldestArchitecture = 80;

// While any thread captures a graph, the driver refuses calls that may allocate, and spoils the
// capture. Loading a module or starting a context puts nothing in a stream, so it may go ahead.
class RelaxedCapture {
 public:
  RelaxedCapture() {
    driver().check(driver().exchange_capture_mode(&mode_), "relax the capture mode");
  }
  ~RelaxedCapture() { driver().exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_ = cu::kRelaxedCapture;
};

int count_devices() {
  int count = 0;
  driver().check(driver().device_count(&count), "count the GPUs");
  return count;
}

}  // namespace

Gpu& Gpu::with_id(int device_id) {
  static auto& gpus = *new std::vector<std::atomic<Gpu*>>(count_devices());
  if (device_id < 0 || static_cast<size_t>(device_id) >= gpus.size()) {
    fail_value("the CUDA device id is ", device_id, "; expected one below ", gpus.size(),
               ", the number of visible GPUs");
  }
  Gpu* gpu = gpus[device_id].load(std::memory_order_acquire);
  if (gpu != nullptr) return *gpu;
  std::unique_ptr<Gpu> made(new Gpu(device_id));
  return gpus[device_id].compare_exchange_strong(gpu, made.get()) ? *made.release() : *gpu;
}

Gpu::Gpu(int device_id) {
  const Driver& cuda = driver();
  cuda.check(cuda.device(&handle_, device_id), "find the GPU");
  const auto attribute = [&](cu::DeviceAttribute which) {
    int value = 0;
    cuda.check(cuda.device_attribute(&value, which, handle_), "read a property of the GPU");
    return value;
  };
  std::array<char, 256> name{};
  cuda.check(cuda.device_name(name.data(), name.size() - 1, handle_), "read the GPU's name");
  properties_ = {
      .id = device_id,
      .name = name.data(),
      .architecture = attribute(cu::kCapabilityMajor) * 10 + attribute(cu::kCapabilityMinor),
      .multiprocessors = attribute(cu::kMultiprocessors),
      .shared_bytes_per_block = attribute(cu::kSharedPerBlockOptIn),
      .shared_bytes_per_multiprocessor = attribute(cu::kSharedPerMultiprocessor),
      .l2_bytes = attribute(cu::kL2Bytes)};
  if (properties_.architecture < kOldestArchitecture) {
    fail(TRUEATTN_UNAVAILABLE, "GPU ", device_id, " (", properties_.name, ") is sm_",
         properties_.architecture, "; expected sm_", kOldestArchitecture,
         " (Ampere) or later. Use a newer GPU, or CPU tensors");
  }
}

void* Gpu::primary_context() {
  const std::lock_guard lock(context_mutex_);
  if (primary_context_ == nullptr) {
    const RelaxedCapture relaxed;
    void* context = nullptr;
    driver().check(driver().retain_primary_context(&context, handle_), "start the GPU's context");
    primary_context_ = context;
  }
  return primary_context_;
}

const Nvrtc& Gpu::compiler() {
  const std::lock_guard lock(compiler_mutex_);
  if (!compiler_) {
    compiler_ = choose_nvrtc(nvrtc_candidates(loaded_libraries()), driver().version,
                             properties_.architecture);
  }
  return *compiler_;
}

void* Gpu::function(const Kernel& kernel, size_t parameter_bytes, u64 context_id) {
  Variant& variant = variant_of(kernel);
  const std::lock_guard lock(variant.mutex);
  void*& function = variant.functions[context_id];
  if (function == nullptr) {
    const RelaxedCapture relaxed;
    if (variant.cubin.empty()) variant.cubin = build(kernel, parameter_bytes);
    function = load(kernel, variant.cubin);
  }
  return function;
}

Gpu::Variant& Gpu::variant_of(const Kernel& kernel) {
  std::string key;
  key.reserve(1000);
  kernel.append_key(key);
  {
    const std::shared_lock lock(variants_mutex_);
    if (const auto found = variants_.find(key); found != variants_.end()) return found->second;
  }
  const std::lock_guard lock(variants_mutex_);
  return variants_[key];
}

std::string Gpu::build(const Kernel& kernel, size_t parameter_bytes) {
  const Nvrtc& nvrtc = compiler();
  const Program program = with_headers(kernel.source(parameter_bytes), kernel_sources());
  const std::vector<std::string> options = nvrtc.options(properties_.architecture);
  const std::string key = nvrtc.cache_key(program, options);
  const DiskCache cache(default_cache_folder());
  if (std::optional<std::string> cubin = cache.find(key)) return *std::move(cubin);
  log_kernel("compiling", kernel);
  std::string cubin = nvrtc.compile(program, options).cubin;
  cache.store(key, cubin);
  return cubin;
}

void* Gpu::load(const Kernel& kernel, const std::string& cubin) const {
  const Driver& cuda = driver();
  void* module = nullptr;
  cuda.check(cuda.load_module(&module, cubin.data()), "load a kernel");
  void* function = nullptr;
  cuda.check(cuda.module_function(&function, module, kernel.symbol().c_str()), "find a kernel");
  // Only a limit: occupancy follows from what each launch asks for.
  int static_bytes = 0;
  cuda.check(cuda.function_attribute(&static_bytes, cu::kStaticSharedBytes, function),
             "read a kernel's shared memory");
  cuda.check(cuda.set_function_attribute(function, cu::kMaxDynamicSharedBytes,
                                         properties_.shared_bytes_per_block - static_bytes),
             "raise a kernel's shared memory");
  return function;
}

}  // namespace trueattn::cuda
