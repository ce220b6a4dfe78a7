// The kernel variants that launch plans ask for.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cuda/runtime/program.h"
#include "support/run.h"

namespace trueattn::testing {

// The instructions that a consumer warp of a Hopper kernel issues for one full tile.
struct TileCost {
  int forward, backward;
};

struct Variant {
  cuda::Program program;
  std::string entry;
  std::vector<std::string> settings;  // Each like "kDim=64".
  int architecture;
  int threads;
  int shared_bytes;
  std::string origin;  // The problem that first needed it.
  bool common;
  std::optional<TileCost> reference_cost;
};

// Calls through the C ABI. Nothing runs, so it must not look at results.
struct Workload {
  std::string name;
  std::function<void(Device&)> call;
  bool common = false;  // Its main kernels must not spill.
  std::optional<TileCost> reference_cost{};
};

// Adds the variants that the workload launches on an emulated GPU, unless they are there already.
void collect(const Workload& workload, int device_id, std::vector<Variant>& variants);

// Adds candidates, greedily, until every kernel is there for each of its architectures, and with
// each value of each of its settings for some architecture.
void add_cover(const std::vector<Variant>& candidates, std::vector<Variant>& chosen);

}  // namespace trueattn::testing
