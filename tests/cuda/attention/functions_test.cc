// Score and mask functions in both families of kernels, on the CPU's random problems.
#include "support/functions.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "support/attention_check.h"
#include "support/scoped_variable.h"

namespace trueattn::testing {
namespace {

// Each function costs the emulator about ten compiles.
int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 6 : std::stoi(count);
}

uint64_t hopper_passes() {
  uint64_t calls = 0;
  for (int index = 0; const char* family = trueattn_call_count(index, &calls); ++index) {
    if (family == std::string("cuda/hopper")) break;
  }
  return calls;
}

class Functions : public ::testing::TestWithParam<int> {};

TEST_P(Functions, InThePortableKernels) {
  const ScopedVariable portable("TRUEATTN_CUDA_PORTABLE", "1");
  const ScopedVariable scratch("TRUEATTN_CUDA_SCRATCH_BYTES", GetParam() % 2 == 0 ? "" : "40000");
  check_random_attention(GetParam(), choices_with_functions());
}

TEST_P(Functions, InHoppersKernels) {
  const auto& ids = gpu_ids();
  const auto hopper =
      std::ranges::find(ids, 90, [](int id) { return CudaDevice(id).architecture(); });
  if (hopper == ids.end()) GTEST_SKIP() << "no Hopper GPU";
  Choices choices = choices_with_functions();
  choices.types = {DType::kBFloat16, DType::kFloat16};
  choices.lengths = {17, 65, 130, 259};
  choices.layouts = {Layout::kDense, Layout::kSwapped};
  choices.paged = choices.row_invariant = 0;
  Case problem = random_case(GetParam(), choices);
  const bool has_rows = problem.find("bias") == nullptr ||
                        (!problem["bias"].shape.empty() && problem["bias"].shape.back() > 1);
  const uint64_t before = hopper_passes();
  check_attention(problem, *hopper, GetParam());
  EXPECT_TRUE(hopper_passes() > before || !has_rows);
}

INSTANTIATE_TEST_SUITE_P(Seed, Functions, ::testing::Range(0, random_case_count()));

}  // namespace
}  // namespace trueattn::testing
