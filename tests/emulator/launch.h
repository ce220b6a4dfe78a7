// Runs one launch of a kernel.
#pragma once

#include <optional>
#include <string>

#include "control.h"
#include "host_compiler.h"

namespace trueattn::emulator {

// Returns the report of the first fault, if there is one.
std::optional<std::string> run_launch(const Launch& launch, const HostKernel& kernel,
                                      const void* parameters);

}  // namespace trueattn::emulator
