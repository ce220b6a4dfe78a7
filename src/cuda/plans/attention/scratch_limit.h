#pragma once

#include <charconv>

#include "base/error.h"
#include "cuda/runtime/environment.h"
#include "formulas/scalar.h"

namespace trueattn::cuda {

// The most bytes of workspace that grow with T x S, a copy of the bias aside.
inline i64 scratch_limit() {
  constexpr i64 kMostBytes = i64{256} << 20;
  constexpr const char* kName = "TRUEATTN_CUDA_SCRATCH_BYTES";
  const std::string_view text = environment(kName);
  if (text.empty()) return kMostBytes;
  i64 bytes = -1;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, bytes).ptr != end || bytes < 0 || bytes > kMostBytes) {
    fail_value(kName, " is ", text, "; expected a number from 0 to ", kMostBytes);
  }
  return bytes;
}

}  // namespace trueattn::cuda
