// Inside the library errors are exceptions; `guarded` turns them into a status at the C boundary.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "trueattn/base.h"

namespace trueattn {

class Error : public std::runtime_error {
 public:
  Error(trueattn_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  trueattn_status status() const { return status_; }

 private:
  trueattn_status status_;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// A message names the argument, its value and what was expected.
template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(trueattn_status status,
                                                       const Parts&... parts) {
  throw Error(status, concat(parts...));
}

template <class... Parts>
[[noreturn]] void fail_value(const Parts&... parts) {
  fail(TRUEATTN_INVALID_VALUE, parts...);
}

// Keeps the message of the exception in flight for trueattn_last_error.
trueattn_status record_current_exception() noexcept;

template <class Body>
trueattn_status guarded(const Body& body) noexcept {
  try {
    body();
    return TRUEATTN_OK;
  } catch (...) {
    return record_current_exception();
  }
}

}  // namespace trueattn
