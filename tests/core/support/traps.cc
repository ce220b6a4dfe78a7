#include "support/traps.h"

#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <limits>
#include <numeric>

#include "support/reference.h"

namespace trueattn::testing {
namespace {

using Values = std::vector<double>;
constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kF32 = DType::kFloat32;

void check(const Case& problem, Device& device) {
  expect_matches_reference(problem, run(problem, device));
}

// One head of size 1, whose output is summed.
Case by_hand(DType type, const Values& q, const Values& k, const Values& v) {
  const auto column = [&](const Values& x) { return array_of(type, {std::ssize(x), 1, 1}, x); };
  return Case()
      .with("q", column(q))
      .with("k", column(k))
      .with("v", column(v))
      .with("d_out", column(Values(q.size(), 1)));
}

void expect_values(const Case& problem, Device& device,
                   const std::map<std::string, Values>& expected) {
  const Arrays results = run(problem, device);
  for (const auto& [name, values] : expected) {
    const Values got = results.at(name).values();
    ASSERT_EQ(got.size(), values.size()) << name;
    for (size_t i = 0; i < got.size(); ++i) {
      if (got[i] == values[i] || (std::isnan(got[i]) && std::isnan(values[i]))) continue;
      EXPECT_NEAR(got[i], values[i], std::abs(values[i]) * (problem.type() == kF32 ? 1e-6 : 0x1p-8))
          << name << " " << i;
    }
  }
}

Array integer(int64_t value) {
  Array array(DType::kInt64, {});
  array.set_integer({}, value);
  return array;
}

// Entry `entry` of the first axis.
Array entry_of(const Array& array, int64_t entry) {
  return Array(array.type, {array.shape.begin() + 1, array.shape.end()})
      .fill([&](const Shape& index) { return array.get(Shape{entry} + index); });
}

void bias_of_every_shape(Device& device) {
  for (int kept = 0; kept < 16; ++kept) {
    Shape shape = {2, 4, 70, 150};
    for (int axis = 0; axis < 4; ++axis) shape[axis] = (kept >> axis & 1) != 0 ? shape[axis] : 1;
    check(plain_case(kBf16, {{2}, 70, 150, 4, 2, 32, 32})
              .with("bias", Random(kept).noise(kBf16, shape)),
          device);
  }
}

void bias_with_heads_innermost(Device& device) {
  Case problem = plain_case(kF32, {{2}, 40, 45, 3, 3, 16, 16});
  problem.result_layout = Layout::kInnermost;
  check(problem.with("bias", Random(1).noise(kF32, {1, 3, 40, 45}, Layout::kInnermost)), device);
}

void keys_4992_with_bias_and_segments(Device& device) {
  Case problem = plain_case(kBf16, {{1}, 70, 4992, 1, 1, 32, 32});
  const auto ids = [](int64_t length, int64_t run) {
    return Array(DType::kInt32, {length}).fill([&](const Shape& index) {
      return index[0] < run ? 0 : 1;
    });
  };
  problem.with("bias", Random(1).noise(kBf16, {70, 4992}));
  check(problem.with("q_segment_ids", ids(70, 50)).with("kv_segment_ids", ids(4992, 3001)), device);
}

void entries_do_not_depend_on_each_other(Device& device) {
  for (const int64_t q_len : {1, 100}) {
    Case whole = plain_case(kBf16, {{3}, q_len, 2100, 2, 1, 32, 32});
    whole.with("kv_lengths", array_of(DType::kInt32, {3}, {2100, 900, 1777}));
    whole.with("bias", Random(1).noise(kBf16, {1, 2, q_len, 2100}));
    whole.dropout = 0.2;
    whole.arrays.at("v").set({0, 5, 0, 0}, NAN);
    Case part = whole;
    for (const auto& [name, array] : whole.arrays) part.with(name, entry_of(array, 2));
    part.dropout_origin[0] = 2;
    const Arrays together = run(whole, device);
    const Arrays alone = run(part, device);
    for (const char* name : {"out", "lse", "d_q", "d_k", "d_v"}) {
      EXPECT_TRUE(entry_of(together.at(name), 2).storage == alone.at(name).storage) << name;
    }
  }
}

void decoding_over_split_keys(Device& device) {
  Case problem = plain_case(kBf16, {{2}, 2, 5000, 4, 1, 64, 64});
  problem.with("q_offsets", array_of(DType::kInt32, {2}, {4998, 2047}))
      .with("sinks", Random(1).noise(kF32, {4}));
  problem.causal = true;
  problem.window_left = 2500;
  check(problem, device);
}

void huge_negative_bias_averages(Device& device) {
  for (const auto& [type, lowest] :
       {std::pair{kF32, -1e9}, {kF32, -FLT_MAX}, {kBf16, -0x1.fep127}}) {
    expect_values(by_hand(type, {1}, {3, 1, 2, 0}, {2, 4, 6, 8})
                      .with("bias", array_of(type, {4}, Values(4, lowest))),
                  device,
                  {{"out", {5}}, {"d_v", Values(4, 0.25)}, {"d_bias", {-0.75, -0.25, 0.25, 0.75}}});
  }
}

void huge_scores_do_not_overflow(Device& device) {
  expect_values(by_hand(kF32, {3e18}, {1e20, 1e20, -1e20}, {1, 3, 9}), device,
                {{"out", {2}}, {"d_v", {0.5, 0.5, 0}}});
}

void row_that_sees_nothing(Device& device) {
  Case problem = by_hand(kF32, {1, 0}, {5, 5}, {2, 6});
  problem.with("mask", array_of(DType::kBool, {2, 1}, {0, 1}))
      .with("d_lse", array_of(kF32, {1, 2}, {NAN, 0}));
  expect_values(problem, device,
                {{"out", {0, 4}},
                 {"lse", {-HUGE_VAL, std::log(2)}},
                 {"d_q", {0, 0}},
                 {"d_k", {0, 0}},
                 {"d_v", {0.5, 0.5}}});
}

void maximum_comes_late(Device& device) {
  Array bias(kF32, {3, 700});
  bias.fill([](const Shape& at) {
    return at[1] == 699 - 300 * at[0] ? 150 : at[1] < 600 && at[0] == 0 ? -HUGE_VAL : 0;
  });
  check(plain_case(kBf16, {{1}, 3, 700}).with("bias", bias), device);
}

void real_nan_reaches_its_row(Device& device) {
  for (const DType type : {kF32, DType::kFloat16}) {
    Case problem = plain_case(type, {{1}, 2, 40});
    problem.arrays.at("q").set({0, 0, 0, 7}, NAN);
    const Arrays results = run(problem, device);
    EXPECT_TRUE(std::isnan(results.at("out").get({0, 0, 0, 0})));
    EXPECT_TRUE(std::isnan(results.at("d_v").get({0, 9, 0, 0})));
  }
}

void nan_bias_at_hidden_pairs(Device& device) {
  Case problem = plain_case(kBf16, {{1}, 150, 150});
  problem.causal = true;
  check(problem.with("bias", Array(kBf16, {150, 150}).fill([](const Shape& at) {
    return at[1] > at[0] ? NAN : 1;
  })),
        device);
}

void float32_bias_keeps_its_precision(Device& device) {
  const double second = 1 / (1 + std::exp(-1));
  expect_values(by_hand(kBf16, {0}, {0, 0}, {0, 1}).with("bias", array_of(kF32, {2}, {3000, 3001})),
                device, {{"out", {second}}});
}

void row_term_keeps_the_rounding_residue(Device& device) {
  expect_values(by_hand(kBf16, {0}, {9, 7}, {512, 516}), device, {{"d_q", {-2}}});
}

void extreme_positions(Device& device) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  Case problem = by_hand(kF32, {0, 0}, {0, 0, 0}, {1, 2, 6});
  problem.causal = true;
  expect_values(problem.with("q_offsets", integer(kMost)), device, {{"out", {3, 3}}});
  expect_values(problem.with("q_offsets", integer(-kMost - 1)), device, {{"out", {0, 0}}});
  problem.causal = false;
  problem.window_left = problem.window_right = kMost;
  expect_values(problem.with("q_offsets", integer(-5)), device, {{"out", {3, 3}}});
  problem.window_left = (int64_t{1} << 40) - 1;
  expect_values(problem.with("q_offsets", integer(int64_t{1} << 40)), device, {{"out", {4, 6}}});
}

// Such logits round coarsely, but each row's weights must still sum to 1 in the backward pass.
void far_alibi_rounds_alike_in_both_passes(Device& device) {
  for (const int64_t offset : {int64_t{1000000000}, (int64_t{1} << 33) + 11}) {
    Case problem = plain_case(kBf16, {{1}, 50, 300});
    problem.arrays.at("d_out").fill([](const Shape&) { return 1; });
    problem.with("alibi_slopes", array_of(kF32, {1}, {0.5})).q_offset = offset;
    const Values d_v = run(problem, device).at("d_v").values();
    EXPECT_NEAR(std::accumulate(d_v.begin(), d_v.end(), 0.0) / (50 * 64), 1, 0x1p-7);
  }
}

void segment_ids_differ_above_32_bits(Device& device) {
  Case problem = by_hand(kF32, {0}, {0, 0}, {1, 2});
  problem.with("q_segment_ids", array_of(DType::kInt64, {1}, {0x1p32}))
      .with("kv_segment_ids", array_of(DType::kInt64, {2}, {0, 0x1p32}));
  expect_values(problem, device, {{"out", {2}}});
}

void empty_axes(Device& device) {
  for (const Shape& size : {Shape{0, 2, 2}, {2, 0, 2}, {2, 2, 0}, {2, 0, 0}}) {
    for (const Shape& bias : {Shape{}, {size[1], size[2]}, {size[2]}}) {
      Case problem = plain_case(kF32, {{size[0]}, size[1], size[2], 2, 2, 8, 8});
      Random random(1);
      problem.with("bias", random.noise(kF32, bias)).with("sinks", random.noise(kF32, {2}));
      problem.with("k", random.noise(kF32, {size[2], 2, 8})).dropout = 0.5;
      check(problem, device);
    }
  }
}

void bias_shared_by_a_large_batch(Device& device) {
  check(plain_case(kBf16, {{300}, 9, 9, 1, 1, 32, 32}).with("bias", Random(1).noise(kBf16, {9, 9})),
        device);
}

void long_sums(Device& device) { check(plain_case(kBf16, {{1}, 3, 32768, 1, 1, 32, 32}), device); }

}  // namespace

const std::vector<Trap>& traps() {
  static const std::vector<Trap> all = with_sequence_traps({
      TRAP(bias_of_every_shape),
      TRAP(bias_with_heads_innermost),
      TRAP(keys_4992_with_bias_and_segments),
      TRAP(entries_do_not_depend_on_each_other),
      TRAP(decoding_over_split_keys),
      TRAP(huge_negative_bias_averages),
      TRAP(huge_scores_do_not_overflow),
      TRAP(row_that_sees_nothing),
      TRAP(maximum_comes_late),
      TRAP(real_nan_reaches_its_row),
      TRAP(nan_bias_at_hidden_pairs),
      TRAP(float32_bias_keeps_its_precision),
      TRAP(row_term_keeps_the_rounding_residue),
      TRAP(extreme_positions),
      TRAP(far_alibi_rounds_alike_in_both_passes),
      TRAP(segment_ids_differ_above_32_bits),
      TRAP(empty_axes),
      TRAP(bias_shared_by_a_large_batch),
      TRAP(long_sums),
  });
  return all;
}

}  // namespace trueattn::testing
