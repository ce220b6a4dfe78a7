// Runs the tools that tests need: the host's compiler, addr2line and the machine-code check.
#pragma once

#include <string>

namespace trueattn::emulator {

struct CommandResult {
  bool succeeded;
  std::string output;  // Standard error too.
};

CommandResult run_command(const std::string& command);

// Quoted for the shell.
std::string shell_word(const std::string& word);

}  // namespace trueattn::emulator
