// The problems whose kernels are compiled.
#pragma once

#include "compile_check/variants.h"

namespace trueattn::testing {

extern const char* const kProblemLineHelp;

// From a line such as "dim=128,causal,bias=1hts".
Workload attention_workload(const std::string& line);

// What speed is claimed for: all of their kernels are compiled, for every architecture.
std::vector<Workload> common_workloads();

// Likewise, for the Hopper kernels alone: their other tile shapes, and the options one by one.
std::vector<Workload> hopper_workloads();

// A wide draw, from whose kernels a cover is chosen.
std::vector<Workload> rare_workloads();

}  // namespace trueattn::testing
