// The portable kernels on the problems that every back end gets.
#include <gtest/gtest.h>

#include <cstdlib>

#include "support/attention_check.h"
#include "support/scoped_variable.h"
#include "support/traps.h"

namespace trueattn::testing {
namespace {

// Nearly all of the time goes into compiling each problem's kernels for the emulator.
int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 24 : std::stoi(count);
}

class Portable : public ::testing::TestWithParam<int> {
  ScopedVariable portable_{"TRUEATTN_CUDA_PORTABLE", "1"};
};

using PortableRandom = Portable;
using PortableTraps = Portable;

TEST_P(PortableRandom, MatchesTheReferenceWithTheSameBitsInAnyOrder) {
  check_random_attention(GetParam());
}

INSTANTIATE_TEST_SUITE_P(Seed, PortableRandom, ::testing::Range(0, random_case_count()));

TEST_P(PortableTraps, AreAvoided) {
  CudaDevice device;
  traps()[GetParam()].check(device);
}

INSTANTIATE_TEST_SUITE_P(All, PortableTraps, ::testing::Range(0, static_cast<int>(traps().size())),
                         [](const auto& test) { return traps()[test.param].name; });

}  // namespace
}  // namespace trueattn::testing
