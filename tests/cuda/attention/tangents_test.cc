// The tangent passes of the portable kernels, on the CPU's random problems.
#include "support/tangents.h"

#include <cstdlib>

#include "attention/portable_test.h"

namespace trueattn::testing {
namespace {

// Each problem costs the emulator up to five main kernels.
int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 8 : std::stoi(count);
}

class Tangents : public PortableTest, public ::testing::WithParamInterface<int> {};

TEST_P(Tangents, MatchTheReferenceWithTheSameBitsInAnyOrder) {
  const ScopedVariable scratch("TRUEATTN_CUDA_SCRATCH_BYTES", GetParam() % 2 == 0 ? "" : "40000");
  check_random_attention(GetParam(), choices_with_tangents());
}

INSTANTIATE_TEST_SUITE_P(Seed, Tangents, ::testing::Range(0, random_case_count()));

}  // namespace
}  // namespace trueattn::testing
