// The CPU kernels against the reference, on every instruction set of this machine.
#include <gtest/gtest.h>

#include <cstdlib>

#include "support/functions.h"
#include "support/reference.h"
#include "support/tangents.h"
#include "support/traps.h"

namespace trueattn::testing {
namespace {

template <class Check>
void on_each_instruction_set(const Check& check) {
  for (int index = 0; const char* name = trueattn_cpu_instruction_set(index); ++index) {
    SCOPED_TRACE(name);
    ASSERT_EQ(trueattn_select_cpu_instruction_set(name), TRUEATTN_OK);
    check();
  }
  ASSERT_EQ(trueattn_select_cpu_instruction_set(nullptr), TRUEATTN_OK);
}

int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 300 : std::stoi(count);
}

class CpuRandom : public ::testing::TestWithParam<int> {
 protected:
  static void check(const Case& problem) {
    const Reference expected = reference(problem);
    on_each_instruction_set([&] {
      const Arrays results = run(problem, 1);
      expect_matches(expected, problem, results);
      expect_same_bits(results, run(problem, 2 + GetParam() % 4));
    });
  }
};

TEST_P(CpuRandom, MatchesTheReferenceWithTheSameBitsOnAnyThreads) {
  check(random_case(GetParam()));
}

TEST_P(CpuRandom, DoesSoWithFunctions) { check(random_case(GetParam(), choices_with_functions())); }

INSTANTIATE_TEST_SUITE_P(Seed, CpuRandom, ::testing::Range(0, random_case_count()));

class CpuTangents : public CpuRandom {};

TEST_P(CpuTangents, DoSoToo) { check(random_case(GetParam(), choices_with_tangents())); }

// Each evaluates the reference up to seven times.
INSTANTIATE_TEST_SUITE_P(Seed, CpuTangents, ::testing::Range(0, random_case_count() / 2));

class CpuTraps : public ::testing::TestWithParam<size_t> {};

TEST_P(CpuTraps, AreAvoided) {
  Device cpu(3);
  on_each_instruction_set([&] { traps()[GetParam()].check(cpu); });
}

INSTANTIATE_TEST_SUITE_P(All, CpuTraps, ::testing::Range(size_t{0}, traps().size()),
                         [](const auto& test) { return traps()[test.param].name; });

TEST(CpuAttention, TakesMoreThan65535EntriesOrHeads) {
  for (const Sizes& sizes : {Sizes{{65537}, 1, 2, 1, 1, 2, 2}, Sizes{{1}, 1, 2, 65537, 65537, 2, 2},
                             Sizes{{1}, 1, 2, 65537, 1, 2, 2}}) {
    const Case problem = plain_case(DType::kBFloat16, sizes);
    expect_matches_reference(problem, run(problem));
  }
}

TEST(CpuAttention, TakesTheWidestHeads) {
  for (const DType type : {DType::kBFloat16, DType::kFloat32}) {
    for (const Sizes& sizes :
         {Sizes{{1}, 50, 130, 1, 1, 1024, 1031}, Sizes{{1}, 3, 5, 2, 1, 8192, 8192}}) {
      const Case problem = plain_case(type, sizes, 0, Layout::kTransposed);
      const Reference expected = reference(problem);
      on_each_instruction_set([&] { expect_matches(expected, problem, run(problem)); });
    }
  }
}

TEST(CpuAttention, SumsAMillionEqualValuesWithinRounding) {
  Case problem = plain_case(DType::kFloat32, {{1}, 1, 1, 1, 1, 1, 1});
  problem.gradients.clear();
  problem.arrays["v"].set({0, 0, 0, 0}, 0.7);
  for (const char* name : {"k", "v"}) {
    problem.arrays[name].shape[1] = 1 << 20;
    problem.arrays[name].strides[1] = 0;
  }
  EXPECT_NEAR(run(problem).at("out").get({0, 0, 0, 0}), 0.7, 3e-6);
}

TEST(CpuAttention, CountsItsPassesAndOnlyChecksWhenAskedToPrepare) {
  const auto passes = [] {
    uint64_t calls = 0;
    EXPECT_STREQ(trueattn_call_count(0, &calls), "cpu/attention");
    return calls;
  };
  const Case problem = plain_case(DType::kFloat32, {});
  const uint64_t before = passes();
  Device cpu;
  Call call(problem, cpu);
  call.tensor("q").data = nullptr;
  call.context.flags = TRUEATTN_PREPARE_ONLY;
  EXPECT_EQ(trueattn_attention_forward(&call.inputs, &call.outputs, &call.context), TRUEATTN_OK);
  EXPECT_EQ(passes(), before);
  run(problem);
  EXPECT_EQ(passes(), before + 2);
  EXPECT_EQ(trueattn_call_count(-1, nullptr), nullptr);
}

TEST(CpuAttention, GroupsThatStraddleRowTilesAddToASharedBiasInOrder) {
  Case problem = plain_case(DType::kFloat32, {{3}, 150, 300, 14, 2, 8, 8});
  problem.with("bias", Random(1).noise(DType::kFloat32, {150, 300})).dropout = 0.1;
  const Arrays results = run(problem, 1);
  expect_matches_reference(problem, results);
  for (const int threads : {2, 3, 8, 16}) expect_same_bits(results, run(problem, threads));
}

}  // namespace
}  // namespace trueattn::testing
