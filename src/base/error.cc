#include "base/error.h"

#include <array>
#include <cstdio>
#include <new>

namespace trueattn {
namespace {

// A fixed buffer, so that reporting an error cannot fail.
thread_local std::array<char, 4096> last_error{};

trueattn_status record(trueattn_status status, const char* message) noexcept {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

}  // namespace

trueattn_status record_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return record(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return record(TRUEATTN_OUT_OF_MEMORY, "out of host memory");
  } catch (const std::exception& error) {
    return record(TRUEATTN_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(TRUEATTN_INTERNAL_ERROR, "unknown exception");
  }
}

}  // namespace trueattn

const char* trueattn_last_error() { return trueattn::last_error.data(); }
