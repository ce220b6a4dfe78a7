// NVIDIA's run-time compiler.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/program.h"
#include "cuda/runtime/shared_library.h"

namespace trueattn::cuda {

class Nvrtc {
 public:
  // Throws TRUEATTN_UNAVAILABLE if `name` cannot be opened or is not NVRTC.
  explicit Nvrtc(const std::string& name);

  const std::string& path() const { return path_; }
  int version() const { return version_; }  // 12080 for 12.8.

  // `architecture` if it is known here, else the first of its major version, else 0. Those between
  // may be Tegra parts, such as sm_87 and sm_101, whose binaries run on no other GPU.
  int target_for(int architecture) const;

  std::vector<std::string> options(int architecture) const;

  struct Output {
    std::string cubin;
    std::string log;
  };

  // Throws TRUEATTN_DEVICE_ERROR with the compiler's log.
  Output compile(const Program& program, const std::vector<std::string>& options) const;

  // All that affects the binary.
  std::string cache_key(const Program& program, const std::vector<std::string>& options) const;

 private:
  void check(int result, const char* action) const;
  std::string read(void* program, const char* size_function, const char* read_function) const;

  SharedLibrary library_;
  std::string path_;
  int version_ = 0;
  std::vector<int> architectures_;
};

}  // namespace trueattn::cuda
