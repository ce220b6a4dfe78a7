// Environment variables.
#pragma once

#include <cstdlib>
#include <string_view>

namespace trueattn::cuda {

// Empty if the variable is not set.
inline std::string_view environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): nothing here sets one.
  return value == nullptr ? "" : value;
}

inline bool is_switched_on(const char* name) {
  const std::string_view value = environment(name);
  return !value.empty() && value != "0";
}

}  // namespace trueattn::cuda
