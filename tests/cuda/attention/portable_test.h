// What the tests of the portable attention kernels share.
#pragma once

#include <gtest/gtest.h>

#include "support/attention_check.h"
#include "support/scoped_variable.h"

namespace trueattn::testing {

// Each variant of a kernel costs the emulator a compile, so most tests keep to bfloat16 and head
// size 32 on one GPU.
class PortableTest : public ::testing::Test {
 protected:
  static Case small_heads(const Shape& batch, int64_t q_len, int64_t kv_len, int64_t heads = 1,
                          int64_t kv_heads = 1) {
    return plain_case(DType::kBFloat16, {batch, q_len, kv_len, heads, kv_heads, 32, 32});
  }

  static Array noise(const Shape& shape) { return Random(1).noise(DType::kBFloat16, shape); }

  static void check(const Case& problem) { check_attention(problem, gpu_ids().front()); }

  CudaDevice device_;

 private:
  ScopedVariable portable_{"TRUEATTN_CUDA_PORTABLE", "1"};
};

}  // namespace trueattn::testing
