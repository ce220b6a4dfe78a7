#include "shell.h"

#include <array>
#include <cstdio>

namespace trueattn::emulator {

CommandResult run_command(const std::string& command) {
  FILE* pipe = popen((command + " 2>&1").c_str(), "re");  // NOLINT(cert-env33-c)
  if (pipe == nullptr) return {false, "cannot start a shell"};
  std::string output;
  std::array<char, 4096> line{};
  while (std::fgets(line.data(), line.size(), pipe) != nullptr) output += line.data();
  return {pclose(pipe) == 0, output};
}

std::string shell_word(const std::string& word) {
  std::string result = "'";
  for (const char c : word) result += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return result + "'";
}

}  // namespace trueattn::emulator
