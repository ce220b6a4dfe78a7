#include "compile_check/demands.h"

#include "base/error.h"
#include "shell.h"

namespace trueattn::testing {
namespace {

// The number just before `unit` in ptxas's log.
int number_before(const std::string& log, const std::string& unit) {
  const size_t end = log.find(" " + unit);
  if (end == std::string::npos) fail(TRUEATTN_INTERNAL_ERROR, "no", unit, " in the log:\n", log);
  return std::stoi(log.substr(log.rfind(' ', end - 1)));
}

// Warps trade registers on the premise that the block starts with all that it may have. With fewer,
// those that wait for more would hang.
void check_register_trade(const Variant& variant, const std::string& log) {
  const int share = 65536 / variant.threads / 8 * 8;
  if (number_before(log, "registers") != share || log.find("setmaxnreg") != std::string::npos) {
    fail(TRUEATTN_INTERNAL_ERROR, "setmaxnreg needs ", share, " registers at the start:\n", log);
  }
}

// Returns the instructions for each tile.
int check_machine_code(const std::filesystem::path& cubin) {
  using emulator::shell_word;
  const auto [succeeded, output] =
      emulator::run_command("PYTHONPATH=" + shell_word(TRUEATTN_CUDA_TESTS) +
                            " python3 -m machine_code " + shell_word(cubin));
  if (!succeeded) fail(TRUEATTN_INTERNAL_ERROR, output);
  return std::stoi(output);
}

void check_tile_cost(const Variant& variant, int instructions) {
  constexpr double kAllowedGrowth = 1.05;
  if (!variant.reference_cost) return;
  const TileCost& cost = *variant.reference_cost;
  const int reference = variant.entry.ends_with("forward") ? cost.forward : cost.backward;
  if (instructions <= kAllowedGrowth * reference) return;
  fail(TRUEATTN_INTERNAL_ERROR, "a tile takes ", instructions,
       " instructions; expected at most 5% more than ", reference);
}

}  // namespace

Resources check_demands(const Variant& variant, const std::string& log,
                        const std::filesystem::path& cubin) {
  Resources used{number_before(log, "registers"), number_before(log, "bytes spill stores"),
                 number_before(log, "bytes stack frame"), std::nullopt};
  if (variant.entry.starts_with("hopper")) {
    check_register_trade(variant, log);
    if (log.find("serialized") != std::string::npos) {
      fail(TRUEATTN_INTERNAL_ERROR, "MMAs no longer run asynchronously:\n", log);
    }
    used.tile_instructions = check_machine_code(cubin);
    check_tile_cost(variant, *used.tile_instructions);
  }
  // A helper kernel is bound by memory, and gains more from resident blocks than a spill costs it.
  const bool is_main = variant.entry.ends_with("forward") || variant.entry.ends_with("backward");
  if (variant.common && is_main && used.spilled_bytes + used.stack_bytes > 0) {
    fail(TRUEATTN_INTERNAL_ERROR, "a common variant spills ", used.spilled_bytes,
         " bytes, and has a stack of ", used.stack_bytes);
  }
  return used;
}

}  // namespace trueattn::testing
