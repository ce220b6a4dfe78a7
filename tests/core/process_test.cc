// Calls from several threads, from a forked child, and under a caller's floating-point mode.
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <cstdlib>
#include <future>

#include "support/reference.h"
#include "support/run.h"

namespace trueattn::testing {
namespace {

// Large enough to take several threads, which wait for each other on d_q and d_bias.
Case threaded_case() {
  return plain_case(DType::kFloat32, {{2}, 200, 600, 2, 2, 16, 16})
      .with("bias", Random(1).noise(DType::kFloat32, {200, 600}));
}

TEST(Process, ThreadsMayCallAtOnce) {
  const Case problem = threaded_case();
  std::vector<std::future<Arrays>> calls;
  for (int threads = 1; threads <= 6; ++threads) {
    calls.push_back(std::async(std::launch::async, [&, threads] { return run(problem, threads); }));
  }
  const Arrays alone = run(problem, 1);
  for (std::future<Arrays>& call : calls) expect_same_bits(alone, call.get());
}

TEST(Process, AServingStepOnManyThreadsNeedsLittleWorkspace) {
  Case problem = plain_case(DType::kBFloat16, {{}, 64, 1, 32, 8, 128, 128});
  const Array pages(problem.type(), {1, 256, 8, 128});
  problem.with("k", pages).with("v", pages).gradients.clear();
  problem.with("page_table", {DType::kInt32, {256, 512}}).with("q_starts", {DType::kInt32, {257}});
  problem.with("kv_lengths", {DType::kInt32, {256}});
  Device device(64);
  const Call call(problem, device);
  size_t bytes = 0;
  ASSERT_EQ(
      trueattn_attention_forward_workspace(&call.inputs, &call.outputs, &call.context, &bytes),
      TRUEATTN_OK)
      << trueattn_last_error();
  EXPECT_LE(bytes, 256 << 20);
}

TEST(Process, EachThreadHasItsOwnLastError) {
  ASSERT_NE(trueattn_attention_check(nullptr), TRUEATTN_OK);
  std::async(std::launch::async, [] {
    EXPECT_NE(trueattn_dropout_words(nullptr, nullptr), TRUEATTN_OK);
  }).get();
  EXPECT_STREQ(trueattn_last_error(), "inputs is NULL; expected a struct");
}

TEST(Process, AForkedChildGetsTheSameBits) {
  const Case problem = threaded_case();
  const Arrays in_parent = run(problem, 4);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(120);  // A hang becomes a failure.
    expect_same_bits(in_parent, run(problem, 4));
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(Process, TheCallersRoundingModeIsIgnoredAndKept) {
  Case problem = threaded_case();
  problem.dropout = 0.3;

  const Arrays to_nearest = run(problem, 2);
  std::fesetround(FE_UPWARD);
  const Arrays upward = run(problem, 2);
  const int mode_after = std::fegetround();
  std::fesetround(FE_TONEAREST);
  EXPECT_EQ(mode_after, FE_UPWARD);
  expect_same_bits(to_nearest, upward);
}

// An emulated processor's features are known, so there a kernel cannot go untested in silence.
TEST(Process, TheBestInstructionSetIsFound) {
  const char* expected = std::getenv("TRUEATTN_TEST_BEST_INSTRUCTION_SET");
  if (expected == nullptr) GTEST_SKIP() << "this processor's features are not given";
  EXPECT_STREQ(trueattn_cpu_instruction_set(0), expected);
}

}  // namespace
}  // namespace trueattn::testing
