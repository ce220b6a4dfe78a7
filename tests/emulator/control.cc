#include "control.h"

#include <atomic>

namespace trueattn::emulator {
namespace {

std::atomic<int> compiles = 0;

}  // namespace

Controls& controls() {
  static Controls instance;
  return instance;
}

int compile_count() { return compiles; }
void count_compile() { ++compiles; }

}  // namespace trueattn::emulator
