// What a compiled kernel must meet.
#pragma once

#include <filesystem>
#include <optional>

#include "compile_check/variants.h"

namespace trueattn::testing {

struct Resources {
  int registers, spilled_bytes, stack_bytes;
  std::optional<int> tile_instructions;  // Of a Hopper kernel.
};

// Reads ptxas's log and the machine code. Throws if the kernel falls short.
Resources check_demands(const Variant& variant, const std::string& log,
                        const std::filesystem::path& cubin);

}  // namespace trueattn::testing
