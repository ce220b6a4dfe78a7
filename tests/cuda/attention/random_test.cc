// The portable kernels on the problems that every back end gets.
#include <cstdlib>

#include "attention/portable_test.h"
#include "support/traps.h"

namespace trueattn::testing {
namespace {

// Nearly all of the time goes into compiling each problem's kernels for the emulator.
int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 36 : std::stoi(count);
}

class PortableRandom : public PortableTest, public ::testing::WithParamInterface<int> {};

TEST_P(PortableRandom, MatchesTheReferenceWithTheSameBitsInAnyOrder) {
  Choices choices;
  if (emulated()) choices.most_work = 1e7;
  check_random_attention(GetParam(), choices);
}

INSTANTIATE_TEST_SUITE_P(Seed, PortableRandom, ::testing::Range(0, random_case_count()));

class PortableTraps : public PortableTest, public ::testing::WithParamInterface<size_t> {};

TEST_P(PortableTraps, AreAvoided) { traps()[GetParam()].check(device_); }

INSTANTIATE_TEST_SUITE_P(All, PortableTraps, ::testing::Range(size_t{0}, traps().size()),
                         [](const auto& test) { return traps()[test.param].name; });

}  // namespace
}  // namespace trueattn::testing
