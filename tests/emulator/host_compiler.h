// Compiles a kernel's source for the host, with the headers of ptx/ in place of the PTX layer.
#pragma once

#include <string>
#include <vector>

#include "cuda/runtime/program.h"

namespace trueattn::emulator {

class HostKernel {
 public:
  // Binaries are kept in TRUEATTN_EMULATOR_CACHE, or else in the build folder, under the hash of
  // the files that the program reaches. Throws with the compiler's output.
  HostKernel(const cuda::Program& program, const std::string& symbol);

  // As one thread.
  void run(const void* parameters) const { entry_(parameters); }
  size_t parameter_bytes() const { return parameter_bytes_; }

  // A line for each of the kernel's functions among these return addresses.
  std::string source_lines(const std::vector<void*>& callers) const;

 private:
  std::string path_;
  void (*entry_)(const void*) = nullptr;
  size_t parameter_bytes_ = 0;
};

}  // namespace trueattn::emulator
