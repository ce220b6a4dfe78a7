// The score policy on plain numbers.
#include <gtest/gtest.h>

#include <array>
#include <cmath>

#include "formulas/attention/score.h"

namespace trueattn {
namespace {

#include "formulas/attention/score.inl"

struct Math {
  using Real = double;
  using V = double;

  static V splat(Real x) { return x; }
  static V tanh(V x) { return std::tanh(x); }
  static V abs(V x) { return std::abs(x); }
  static V fma(V a, V b, V c) { return std::fma(a, b, c); }
  static V distance(int position, int key) { return position - key; }
  static V for_keys(int key, const auto& function) { return function(key); }
};

class Policy : public ::testing::Test {
 protected:
  Policy() {
    p.batch = {{1, 1, 1, 1}};
    p.q_len = p.heads = 2;
    p.kv_len = 3;
    p.scale = 0.5;
    p.bias = {values.data(), {}, {6, 3, 1}, DType::kFloat32, true, false};
  }

  ScorePolicy<Math> policy() const { return {p, score_terms(p), inner_scale(p), p.softcap}; }

  std::array<float, 12> values{1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  Problem p{};
};

TEST_F(Policy, CapsThenAddsTheBiasAndAlibi) {
  p.softcap = 4;
  p.alibi_slopes = {values.data(), {}, {1, 0, 0}, DType::kFloat32, true, false};
  const auto query = policy().query({p.entry(0), 1, 0, 9}, policy().head(p.entry(0), 1));
  const auto logit = policy().logit(6, 100, query, 2);
  EXPECT_DOUBLE_EQ(logit.value, 4 * std::tanh(0.75) + 100 - 2 * 7);
  EXPECT_DOUBLE_EQ(logit.slope, 1 / std::pow(std::cosh(0.75), 2));
}

TEST_F(Policy, LoadsAnInputByItsAxesAndPaddingAsZero) {
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 1, 1, 0}, 2), 12);
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 1, 2, 0}, 0), 0);
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 0, 0, 0}, 3), 0);
  int length = 1;
  p.q_lengths = p.kv_lengths = {&length, {}, {}, DType::kInt32, true, false};
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 1, 0, 0}, 0), 7);
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 1, 1, 0}, 0), 0);
  EXPECT_EQ(policy().load<Input::bias>({p.entry(0), 1, 0, 0}, 1), 0);
}

TEST_F(Policy, LoadsIndicesAsNumbers) {
  std::array<i64, 3> ids{4, -5, 6};
  p.kv_segment_ids = {ids.data(), {}, {1, 0, 0}, DType::kInt64, true, false};
  EXPECT_EQ(policy().load<Input::kv_segment_ids>({p.entry(0), 0, 0, 0}, 1), -5);
}

TEST(ScoreTerms, AnUnknownOneGetsItsPlaceAndASlope) {
  const ScoreTerms terms{ScoreTerms::bit(Input::sinks)};
  EXPECT_TRUE(terms.need_place() && terms.have_slope() && !terms.are_none());
}

}  // namespace
}  // namespace trueattn
