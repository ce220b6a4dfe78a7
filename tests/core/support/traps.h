// Problems of the kinds that attention kernels get wrong, for every back end to run.
#pragma once

#include "support/run.h"

namespace trueattn::testing {

struct Trap {
  std::string name;  // Fit for a test's name.
  // Builds its problems, runs them on the device and records GoogleTest failures.
  std::function<void(Device&)> check;
};

const std::vector<Trap>& traps();

// For the files that list them.
#define TRAP(function) \
  { #function, function }
std::vector<Trap> with_sequence_traps(std::vector<Trap> others);

}  // namespace trueattn::testing
