// The stand-in driver's modules and launches.
#include <cstring>
#include <memory>
#include <mutex>

#include "base/error.h"
#include "cuda/runtime/driver.h"
#include "hopper/tensor_map.h"
#include "launch.h"
#include "stand_in/driver.h"
#include "stand_in/image.h"

namespace trueattn::emulator {
namespace {

// A module holds one function, and is its handle too.
struct Module {
  DriverContext context;
  cuda::Program program;
  std::string symbol;
  int max_shared_bytes = 48 << 10;
  std::mutex mutex;
  std::shared_ptr<HostKernel> kernel;

  std::shared_ptr<HostKernel> compiled() {
    if (controls().edit) {
      cuda::Program edited = program;
      controls().edit(edited);
      return std::make_shared<HostKernel>(edited, symbol);
    }
    const std::lock_guard lock(mutex);
    if (!kernel) kernel = std::make_shared<HostKernel>(program, symbol);
    return kernel;
  }
};

struct alignas(64) Parameters {
  std::array<char, 32764> bytes;
};

Result check_launch(const Module& module, const Launch& launch) {
  if (current_context() == nullptr || current_context()->id != module.context.id) {
    return refuse(kInvalidHandle, "the function belongs to another context");
  }
  const auto [x, y, z] = launch.grid;
  if (x < 1 || y < 1 || y > 65535 || z < 1 || z > 65535) {
    return refuse(kInvalidValue, concat("the grid is ", x, " x ", y, " x ", z));
  }
  if (launch.threads < 32 || launch.threads > 1024 || launch.threads % 32 != 0) {
    return refuse(kInvalidValue, concat("a block has ", launch.threads, " threads"));
  }
  if (launch.shared_bytes < 0 || launch.shared_bytes > module.max_shared_bytes) {
    return refuse(kInvalidValue, concat("a block asks for ", launch.shared_bytes, " bytes"));
  }
  return kSuccess;
}

Result start(Module& module, const Launch& launch, const void* argument, void* stream) {
  const std::shared_ptr<HostKernel> kernel = module.compiled();
  const auto parameters = std::make_shared<Parameters>();
  std::memcpy(parameters.get(), argument, kernel->parameter_bytes());
  return submit(stream, [=] {
    const std::optional<std::string> report = run_launch(launch, *kernel, parameters.get());
    return report ? refuse(kLaunchFailed, *report) : kSuccess;
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuModuleLoadData(void** module, const char* bytes) {
  if (current_context() == nullptr) return refuse(kInvalidContext, "no context is current");
  if (capture_forbids_allocation()) return refuse(kCaptureUnsupported, "a graph is being captured");
  cuda::Program program;
  if (bytes == Image::kMagic) {
    Image image = Image::read(bytes);
    if (image.architecture != kGpus[current_context()->device].architecture) {
      return refuse(kNoBinaryForGpu, concat("the binary is for sm_", image.architecture));
    }
    program = std::move(image.program);
  } else if (!controls().dry_run || std::memcmp(bytes, "\177ELF", 4) != 0) {
    return refuse(kInvalidImage, "only a dry run takes a real cubin");
  }
  auto* loaded = new Module;
  loaded->context = *current_context();
  loaded->program = std::move(program);
  *module = loaded;
  return kSuccess;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  static_cast<Module*>(module)->symbol = name;
  *function = module;
  return kSuccess;
}

int cuFuncGetAttribute(int* value, int attribute, void* /*function*/) {
  *value = 0;
  return attribute == cuda::cu::kStaticSharedBytes ? kSuccess : refuse(kInvalidValue, "unknown");
}

int cuFuncSetAttribute(void* function, int attribute, int value) {
  auto& module = *static_cast<Module*>(function);
  if (attribute != cuda::cu::kMaxDynamicSharedBytes ||
      value > (kGpus[module.context.device].shared_kib_per_multiprocessor - 1) << 10) {
    return refuse(kInvalidValue, concat("attribute ", attribute, " cannot be ", value));
  }
  module.max_shared_bytes = value;
  return kSuccess;
}

int cuLaunchKernel(void* function, int grid_x, int grid_y, int grid_z, int block_x, int block_y,
                   int block_z, int shared_bytes, void* stream, void** arguments,
                   void** /*extra*/) {
  auto& module = *static_cast<Module*>(function);
  if (block_y != 1 || block_z != 1) return refuse(kInvalidValue, "blocks have one axis");
  const Launch launch{&module.program,          module.symbol, module.context.device,
                      {grid_x, grid_y, grid_z}, block_x,       shared_bytes};
  if (const Result result = check_launch(module, launch); result != kSuccess) return result;
  try {
    if (controls().on_launch) controls().on_launch(launch);
    return controls().dry_run ? kSuccess : start(module, launch, arguments[0], stream);
  } catch (const std::exception& error) {
    return refuse(kLaunchFailed, error.what());
  }
}

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, void* address, const u64* sizes,
                           const u64* strides, const u32* box, const u32* steps, int interleave,
                           int swizzle, int l2_promotion, int fill) {
  if (current_context() == nullptr) return refuse(kInvalidContext, "no context is current");
  if (encode_tensor_map(map, type, rank, address, sizes, strides, box, steps, interleave, swizzle,
                        l2_promotion, fill) == kSuccess) {
    return kSuccess;
  }
  return refuse(kInvalidValue, "the tensor map breaks a rule of cuTensorMapEncodeTiled");
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace trueattn::emulator
