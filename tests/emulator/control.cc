#include "control.h"

#include <atomic>

#include "cuda/runtime/environment.h"

namespace trueattn::emulator {
namespace {

std::atomic<int> compiles = 0;

}  // namespace

int default_nvrtc_version() {
  const std::string chosen(cuda::environment("TRUEATTN_EMULATOR_NVRTC_VERSION"));
  return chosen.empty() ? 13000 : std::stoi(chosen);
}

Controls& controls() {
  static Controls instance;
  return instance;
}

int compile_count() { return compiles; }
void count_compile() { ++compiles; }

}  // namespace trueattn::emulator
