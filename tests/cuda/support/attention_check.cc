#include "support/attention_check.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "support/reference.h"

namespace trueattn::testing {

void check_attention(const Case& problem, int device_id, uint64_t seed) {
  CudaDevice device(device_id);
  SCOPED_TRACE(concat("sm_", device.architecture(), ", seed ", seed, ": ", describe(problem)));
  try {
    emulator::controls().schedule = emulator::Schedule::numbered(seed);
    const Arrays results = run(problem, device);
    expect_matches_reference(problem, results);
    emulator::controls().schedule = emulator::Schedule::numbered(~seed);
    expect_same_bits(results, run(problem, device));
  } catch (const std::exception& error) {
    ADD_FAILURE() << error.what();
  }
}

void check_random_attention(uint64_t seed, const Choices& choices) {
  check_attention(random_case(seed, choices), gpu_for(seed), seed);
}

}  // namespace trueattn::testing
