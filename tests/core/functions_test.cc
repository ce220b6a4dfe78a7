// The list of expressions as input, and the exact sums.
#include "support/functions.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "formulas/functions/exact_sum.h"
#include "formulas/functions/ranges.h"
#include "support/run.h"

namespace trueattn::testing {
namespace {

using List = std::vector<trueattn_expression>;

Case small_problem() {
  Case problem = plain_case(DType::kFloat32, {{2}, 19, 21, 2, 1, 4, 4});
  problem.constants = {0.5, HUGE_VAL};
  problem.with("integer_tables", array_of(DType::kInt64, {3}, {1, -0x1p62, 7}));
  problem.with("bool_tables", array_of(DType::kBool, {2}, {1, 0}));
  return problem.with("real_tables", Random(0).noise(DType::kFloat32, {6}));
}

TEST(Expressions, AWrongListIsRefusedWithItsCause) {
  const trueattn_expression score{TRUEATTN_OP_SCORE, {}};
  const trueattn_expression key{TRUEATTN_OP_KEY, {}};
  const trueattn_expression returned{TRUEATTN_OP_RETURN_SCORE, {}};
  const std::vector<std::pair<List, const char*>> wrong = {
      {{}, "expected a function with real_tables"},
      {{score}, "return nothing"},
      {{{999, {}}}, "expression 0 has operation 999"},
      {{score, {TRUEATTN_OP_ADD, {0, 1}}}, "expected an earlier expression"},
      {{{TRUEATTN_OP_KEY, {0, 0, 5}}}, "5 for operand 2; expected 0"},
      {{score, {TRUEATTN_OP_XOR, {}}}, "expected an integer"},
      {{{TRUEATTN_OP_REAL, {2}}}, "expected 0 to 1"},
      {{key, {TRUEATTN_OP_LOAD_REAL, {}}}, "expected an INDEX"},
      {{key, {TRUEATTN_OP_INDEX, {0, 4, -1}}, {TRUEATTN_OP_LOAD_REAL, {1, 3}}}, "expected 0 to 2"},
      {{key, {TRUEATTN_OP_INDEX, {0, 7, -1}}, {TRUEATTN_OP_LOAD_REAL, {1}}}, "at most the 6"},
      {{key, {TRUEATTN_OP_INDEX, {0, 1 << 16, -1}}, {TRUEATTN_OP_INDEX, {0, 1 << 15, 1}}}, "2^31"},
      {{score, {TRUEATTN_OP_LESS, {}}, {TRUEATTN_OP_RETURN_MASK, {1}}}, "not depend on the score"},
      {{score, returned, returned}, "each result once"},
      {List(TRUEATTN_MAX_EXPRESSIONS + 1, score), "at most 1024"}};
  for (const auto& [list, cause] : wrong) {
    Case problem = small_problem();
    problem.expressions = list;
    Device cpu;
    EXPECT_EQ(Call(problem, cpu).forward(), TRUEATTN_INVALID_VALUE) << cause;
    EXPECT_THAT(trueattn_last_error(), ::testing::HasSubstr(cause));
  }
}

// Under the sanitizers this also shows that no number traps and no index leaves its table.
TEST(Expressions, WhateverTheValidatorAcceptsRunsAndRepeats) {
  Random random(0);
  Device cpu;
  for (int trial = 0; trial < 150; ++trial) {
    Case problem = small_problem();
    for (int64_t leaf = TRUEATTN_OP_SCORE; leaf <= TRUEATTN_OP_KEY; ++leaf)
      add_expression(problem, leaf);
    const auto try_to_add = [&](int64_t operation) {
      const auto operand = [&](double chance) -> int64_t {
        if (!random.chance(chance)) return 0;
        if (random.chance(0.85)) return std::ssize(problem.expressions) - random.integer(1, 5);
        return random.choice<int64_t>({-1, -1, 1, 3, 31, 64, INT32_MIN, INT64_MIN, INT64_MAX});
      };
      const trueattn_expression drawn{operation, {operand(1), operand(0.6), operand(0.3)}};
      Case longer = problem;
      longer.expressions.push_back(drawn);
      add_expression(longer, TRUEATTN_OP_RETURN_SCORE, 0);
      if (operation == TRUEATTN_OP_RETURN_SCORE) longer.expressions.pop_back();
      const Call call(longer, cpu);
      if (trueattn_attention_check(&call.inputs) != TRUEATTN_OK) return false;
      problem.expressions.push_back(drawn);
      return true;
    };
    while (problem.expressions.size() < 25) {
      if (random.chance(0.1)) {
        const int64_t index =
            add_expression(problem, TRUEATTN_OP_INDEX, random.integer(1, 4), 2, -1);
        add_expression(problem, random.integer(TRUEATTN_OP_LOAD_REAL, TRUEATTN_OP_LOAD_BOOL),
                       index);
      }
      try_to_add(random.integer(TRUEATTN_OP_INTEGER, TRUEATTN_OP_LOAD_BOOL));
    }
    try_to_add(TRUEATTN_OP_RETURN_MASK);
    while (!try_to_add(TRUEATTN_OP_RETURN_SCORE)) continue;
    SCOPED_TRACE(describe(problem));
    const Arrays once = run(problem, 1);
    for (const auto& [name, array] : run(problem, 3))
      EXPECT_THAT(array.values(),
                  ::testing::Pointwise(::testing::NanSensitiveDoubleEq(), once.at(name).values()));
  }
}

template <auto kOperation, auto kInterval>
void expect_encloses() {
  const std::vector<i64> ends = {INT64_MIN, INT64_MIN + 1, -(1LL << 32), -9, -1, 0, 1, 2, 7, 62, 64,
                                 1LL << 31, 1LL << 62,     INT64_MAX};
  Random random(0);
  const auto draw = [&] {
    std::array<i64, 3> x{random.choice(ends), random.choice(ends), random.choice(ends)};
    if (random.chance(0.5)) std::ranges::generate(x, [&] { return random.integer(-20, 20); });
    if (random.chance(0.3)) x[0] = x[1] = x[2];
    std::ranges::sort(x);
    return std::pair(x[1], functions::Range{x[0], x[2]});
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const auto [x, xs] = draw();
    const auto [y, ys] = draw();
    ASSERT_TRUE(kInterval(xs, ys).holds(kOperation(x, y))) << x << ", " << y;
  }
}

TEST(Intervals, HoldEveryResult) {
#define TRUEATTN_CHECK(name) expect_encloses<operations::name<i64>, functions::intervals::name>()
  TRUEATTN_CHECK(add);
  TRUEATTN_CHECK(subtract);
  TRUEATTN_CHECK(multiply);
  TRUEATTN_CHECK(floor_divide);
  TRUEATTN_CHECK(trunc_divide);
  TRUEATTN_CHECK(floor_remainder);
  TRUEATTN_CHECK(trunc_remainder);
  TRUEATTN_CHECK(minimum);
  TRUEATTN_CHECK(maximum);
  TRUEATTN_CHECK(less);
  TRUEATTN_CHECK(less_equal);
  TRUEATTN_CHECK(equal);
  TRUEATTN_CHECK(not_equal);
  TRUEATTN_CHECK(bit_and);
  TRUEATTN_CHECK(bit_or);
  TRUEATTN_CHECK(bit_xor);
  TRUEATTN_CHECK(shift_left);
  TRUEATTN_CHECK(shift_right);
#undef TRUEATTN_CHECK
}

template <class Real>
double exact_sum_of(const std::vector<Real>& terms) {
  ExactSum<Real> sum{};
  for (const Real x : terms) sum.add(x, [](i64* digit, i64 term) { *digit += term; });
  return sum.value();
}

TEST(ExactSum, LosesNothingInAnyOrder) {
  std::vector<float> terms = {-FLT_MAX, -1, 0x1.fffffep-100F, 1, FLT_MAX};
  do {
    EXPECT_EQ(exact_sum_of(terms), 0x1.fffffep-100);
  } while (std::ranges::next_permutation(terms).found);
  EXPECT_EQ(exact_sum_of<double>({DBL_MAX, DBL_MIN, -DBL_MAX}), DBL_MIN);
  EXPECT_EQ(exact_sum_of<double>({DBL_MAX, -0.1}), DBL_MAX);
  EXPECT_EQ(exact_sum_of<double>({-0.1}), -0.1);
}

TEST(ExactSum, KeepsWhatIsNotFinite) {
  EXPECT_EQ(exact_sum_of<float>({1, INFINITY}), HUGE_VAL);
  EXPECT_EQ(exact_sum_of<float>({-INFINITY, 1, -INFINITY}), -HUGE_VAL);
  EXPECT_TRUE(std::isnan(exact_sum_of<float>({INFINITY, -INFINITY})));
  EXPECT_TRUE(std::isnan(exact_sum_of<double>({NAN, 1})));
}

}  // namespace
}  // namespace trueattn::testing
