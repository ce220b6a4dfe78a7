// A translation unit with the embedded headers that it reaches.
#pragma once

#include <map>
#include <span>
#include <string>

namespace trueattn::cuda {

struct EmbeddedFile {
  const char* name;  // As it is included: "formulas/scalar.h".
  const char* text;
};

// Every header under src/formulas and src/cuda/kernels. The build generates the definition.
std::span<const EmbeddedFile> embedded_files();

struct Program {
  std::string source;
  std::map<std::string, std::string> headers;
};

// Follows lines that start with `#include "`, so that a change to another kernel's header keeps
// this one's cached binary.
Program with_headers(std::string source, std::span<const EmbeddedFile> files = embedded_files());

}  // namespace trueattn::cuda
