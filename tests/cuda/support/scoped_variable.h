// Sets an environment variable, such as TRUEATTN_CUDA_PORTABLE, for a while.
#pragma once

#include <cstdlib>
#include <optional>
#include <string>

namespace trueattn::testing {

// NOLINTBEGIN(concurrency-mt-unsafe): tests use it while they have one thread.
class ScopedVariable {
 public:
  // A null value removes the variable.
  ScopedVariable(const char* name, const char* value) : name_(name) {
    if (const char* old_value = std::getenv(name)) old_value_ = old_value;
    set(value);
  }
  ~ScopedVariable() { set(old_value_ ? old_value_->c_str() : nullptr); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  void set(const char* value) const {
    value == nullptr ? unsetenv(name_) : setenv(name_, value, 1);
  }

  const char* name_;
  std::optional<std::string> old_value_;
};
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace trueattn::testing
