#include "cuda/runtime/nvrtc.h"

#include <dlfcn.h>

#include <algorithm>
#include <cfenv>
#include <clocale>
#include <filesystem>
#include <memory>

#include "base/error.h"
#include "cuda/runtime/driver.h"

namespace trueattn::cuda {
namespace {

// NVRTC opens this library by name when it first compiles, but in many wheels its own folder is not
// on its search path. The loader reuses a library of that name that is already open.
void open_builtins(const std::filesystem::path& nvrtc_path, int version) {
  const auto path =
      nvrtc_path.parent_path() / ("libnvrtc-builtins.so." + cuda_version_text(version));
  dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
}

// Keeps the calling thread's state and the compiler's apart.
class CompilerThreadState {
 public:
  CompilerThreadState() {
    // XLA's threads flush subnormals, which must not reach constants that are folded and cached.
    std::fegetenv(&floating_point_mode_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~CompilerThreadState() {
    std::fesetenv(&floating_point_mode_);
    // NVRTC before 12.6.2 leaves the thread in the C locale, where Python cannot read UTF-8.
    uselocale(locale_);
  }
  CompilerThreadState(const CompilerThreadState&) = delete;
  CompilerThreadState& operator=(const CompilerThreadState&) = delete;

 private:
  std::fenv_t floating_point_mode_{};
  locale_t locale_ = uselocale(nullptr);
};

}  // namespace

Nvrtc::Nvrtc(const std::string& name) : library_(name), path_(library_.path()) {
  int (*read_version)(int*, int*) = library_.symbol("nvrtcVersion");
  int (*count_architectures)(int*) = library_.symbol("nvrtcGetNumSupportedArchs");
  int (*read_architectures)(int*) = library_.symbol("nvrtcGetSupportedArchs");
  int major = 0;
  int minor = 0;
  check(read_version(&major, &minor), "tell its version");
  version_ = major * 1000 + minor * 10;
  int count = 0;
  check(count_architectures(&count), "count its architectures");
  architectures_.resize(count);
  check(read_architectures(architectures_.data()), "list its architectures");
  open_builtins(path_, version_);
}

int Nvrtc::target_for(int architecture) const {
  for (const int target : {architecture, architecture / 10 * 10}) {
    if (std::ranges::find(architectures_, target) != architectures_.end()) return target;
  }
  return 0;
}

std::vector<std::string> Nvrtc::options(int architecture) const {
  // Only sm_90a has wgmma, and it runs on every sm_90 GPU.
  return {concat("--gpu-architecture=sm_", target_for(architecture), architecture == 90 ? "a" : ""),
          "--std=c++20", "--fmad=false", "--device-as-default-execution-space"};
}

void Nvrtc::check(int result, const char* action) const {
  if (result == 0) return;
  const char* (*error_string)(int) = library_.symbol("nvrtcGetErrorString");
  fail(TRUEATTN_DEVICE_ERROR, "NVRTC (", path_, ") failed to ", action, ": ", error_string(result));
}

std::string Nvrtc::read(void* program, const char* size_function, const char* read_function) const {
  int (*read_size)(void*, size_t*) = library_.symbol(size_function);
  int (*read_bytes)(void*, char*) = library_.symbol(read_function);
  size_t size = 0;
  check(read_size(program, &size), "measure its output");
  std::string bytes(size, '\0');
  check(read_bytes(program, bytes.data()), "hand over its output");
  return bytes;
}

Nvrtc::Output Nvrtc::compile(const Program& program,
                             const std::vector<std::string>& options) const {
  int (*create)(void**, const char*, const char*, int, const char* const*, const char* const*) =
      library_.symbol("nvrtcCreateProgram");
  int (*run)(void*, int, const char* const*) = library_.symbol("nvrtcCompileProgram");
  int (*destroy)(void**) = library_.symbol("nvrtcDestroyProgram");

  const CompilerThreadState isolated;
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : program.headers) {
    names.push_back(name.c_str());
    texts.push_back(text.c_str());
  }
  void* handle = nullptr;
  check(create(&handle, program.source.c_str(), "kernel.cu", static_cast<int>(names.size()),
               texts.data(), names.data()),
        "create a program");
  const std::unique_ptr<void*, int (*)(void**)> owner(&handle, destroy);

  std::vector<const char*> arguments;
  arguments.reserve(options.size());
  for (const std::string& option : options) arguments.push_back(option.c_str());
  const int result = run(handle, static_cast<int>(arguments.size()), arguments.data());

  std::string log = read(handle, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  if (!log.empty()) log.pop_back();  // The terminating zero.
  if (result != 0) {
    fail(TRUEATTN_DEVICE_ERROR, "NVRTC ", cuda_version_text(version_), " (", path_,
         ") failed with error ", result, " to compile a kernel:\n", log, "\n", program.source);
  }
  return {read(handle, "nvrtcGetCUBINSize", "nvrtcGetCUBIN"), log};
}

std::string Nvrtc::cache_key(const Program& program,
                             const std::vector<std::string>& options) const {
  // Patch releases report the same version, but differ in size.
  std::error_code ignored;
  std::string key = concat(version_, " ", std::filesystem::file_size(path_, ignored));
  const auto add = [&](const std::string& part) { key.append(1, '\0').append(part); };
  for (const std::string& option : options) add(option);
  add(program.source);
  for (const auto& [name, text] : program.headers) {
    add(name);
    add(text);
  }
  return key;
}

}  // namespace trueattn::cuda
