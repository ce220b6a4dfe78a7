// How tests steer and watch the emulator. Set these while no launch is running.
#pragma once

#include <array>
#include <deque>
#include <functional>
#include <string>

#include "cuda/runtime/program.h"
#include "formulas/scalar.h"

namespace trueattn::emulator {

// The GPUs that the stand-in driver shows, by device id, with the limits of the real ones. The last
// two are for tests of errors: one is too old, and no compiler knows the other.
struct GpuModel {
  int architecture;
  int shared_kib_per_multiprocessor;  // A block may use all but one.
  int l2_mib;
};

constexpr std::array<GpuModel, 8> kGpus = {{{80, 164, 40},
                                            {86, 100, 6},
                                            {89, 100, 72},
                                            {90, 228, 50},
                                            {100, 228, 126},
                                            {120, 100, 96},
                                            {75, 64, 4},
                                            {990, 228, 50}}};
constexpr int kSupportedGpus = 6;

// Each holds one block, so that small problems already queue for them.
constexpr int kMultiprocessors = 4;

struct Launch {
  const cuda::Program* program;
  std::string symbol;
  int device;
  std::array<int, 3> grid;
  int threads;
  int shared_bytes;
};

// A GPU promises no order, so a kernel must give the same bits under all of these.
struct Schedule {
  bool last_block_first = false;
  bool last_warp_first = false;
  bool last_lane_first = false;

  static Schedule numbered(u64 n) { return {(n & 1) != 0, (n & 2) != 0, (n & 4) != 0}; }
};

// 13000, or what TRUEATTN_EMULATOR_NVRTC_VERSION says.
int default_nvrtc_version();

struct Controls {
  Schedule schedule;
  std::function<void(const Launch&)> on_launch;
  // Changes a kernel's source before it runs.
  std::function<void(cuda::Program&)> edit;
  // Launches are checked against the GPU's limits but not run, so pointers may be anything.
  bool dry_run = false;

  int driver_version = 13000;
  int init_result = 0;
  int nvrtc_version = default_nvrtc_version();
  std::deque<int> next_nvrtc_versions;  // Each query takes one, while there are any.
};

Controls& controls();

// How often the stand-in for NVRTC has compiled.
int compile_count();
void count_compile();

}  // namespace trueattn::emulator
