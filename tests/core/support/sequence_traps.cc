// The traps of packed sequences, pages, segments and row invariance.
#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "support/sequences.h"
#include "support/traps.h"

namespace trueattn::testing {
namespace {

using ::testing::HasSubstr;

// One type and head size for all, since each variant of a kernel costs the emulator a compile.
Case small_heads(const Shape& batch, int64_t q_len, int64_t kv_len, int64_t heads = 2) {
  return plain_case(DType::kBFloat16, {batch, q_len, kv_len, heads, 1, 32, 32});
}

void check(const Case& problem, Device& device) {
  expect_matches_reference(problem, run(problem, device));
}

void sequences_of_very_different_lengths(Device& device) {
  Random random(1);
  Case problem =
      with_lengths(small_heads({6}, 300, 600), {1, 0, 300, 7, 130, 0}, {600, 9, 300, 0, 257, 0});
  problem.causal = true;
  check(packed(problem, random), device);
  problem.with("sinks", random.noise(DType::kFloat32, {6, 2}));
  check(packed(problem.with("bias", random.noise(problem.type(), {300, 600})), random), device);
}

void packs_with_no_tokens_or_sequences(Device& device) {
  Random random(2);
  for (int draw = 0; draw < 3; ++draw) {
    check(packed(with_lengths(small_heads({2}, 20, 20), {0, 0}, {0, 20}), random), device);
    check(packed(with_lengths(small_heads({2}, 20, 20), {20, 1}, {0, 0}), random), device);
    check(packed(with_lengths(small_heads({0}, 20, 20), {}, {}), random), device);
  }
}

void a_serving_step_with_one_long_prompt(Device& device) {
  Random random(3);
  Case problem = with_lengths(small_heads({12}, 35, 1100, 3), {1, 1, 35, 0, 1, 1, 1, 0, 1, 0, 0, 1},
                              {1100, 17, 300, 5, 1, 0, 16, 0, 1025, 0, 0, 33});
  problem.causal = true;
  problem.gradients.clear();
  for (int draw = 0; draw < 3; ++draw) check(packed(problem, random, 16), device);
}

void segments_in_any_order(Device& device) {
  Case problem = small_heads({2}, 700, 700);
  // The first entry's ids each lie together; the second has one that comes back.
  const std::vector<double> ids = {9, -4, 1e15, 0, 7, 2, -4e15, 5, 3, 8, 1, 6, 4, 11, -4};
  const Array by_token = Array(DType::kInt64, {2, 700}).fill([&](const Shape& at) {
    return ids[at[1] / (at[0] == 0 ? 53 : 47)];
  });
  check(problem.with("q_segment_ids", by_token).with("kv_segment_ids", by_token), device);
}

// A part of an array's second axis.
Array rows_of(const Array& from, int64_t first, int64_t count) {
  Shape shape = from.shape;
  shape[1] = count;
  return Array(from.type, shape).fill([&](Shape at) {
    at[1] += first;
    return from.get(at);
  });
}

void rows_have_the_bits_of_the_whole_pass(Device& device) {
  constexpr int64_t kQueries = 150;
  constexpr int64_t kKeys = 2100;
  Random random(4);
  Case whole = small_heads({1}, kQueries, kKeys);
  whole.with("sinks", random.noise(DType::kFloat32, {2})).gradients.clear();
  whole.causal = whole.row_invariant = true;
  whole.q_offset = kKeys - kQueries;
  for (const int64_t window : {kKeys, int64_t{1000}}) {
    whole.window_left = window;
    const Arrays expected = run(whole, device);
    expect_matches_reference(whole, expected);
    for (const auto& [first, count] : {std::pair{0, 1}, {97, 3}, {149, 1}, {80, 40}}) {
      SCOPED_TRACE(first);
      Case step = whole;
      std::erase_if(step.arrays, [](const auto& array) { return array.first.starts_with("d_"); });
      step.q_offset = *whole.q_offset + first;
      step.arrays["q"] = rows_of(whole["q"], first, count);
      for (const char* name : {"k", "v"})
        step.arrays[name] = rows_of(whole[name], 0, *step.q_offset + count);
      const auto expect_rows = [&, first = first, count = count](const Case& problem) {
        const Arrays results = run(problem, device);
        const Array* starts = problem.find("q_starts");
        const int64_t start = starts == nullptr ? 0 : starts->get_integer({0});
        for_each_index({count, 2, 32}, [&](const Shape& at) {
          ASSERT_EQ(results.at("out").get({0, start + at[0], at[1], at[2]}),
                    expected.at("out").get({0, first + at[0], at[1], at[2]}));
          ASSERT_EQ(results.at("lse").get({0, at[1], start + at[0]}),
                    expected.at("lse").get({0, at[1], first + at[0]}));
        });
      };
      expect_rows(step);
      step = with_lengths(step, {static_cast<double>(count)}, {kKeys});
      expect_rows(packed(step, random, 50));
    }
  }
}

void a_sequence_ignores_the_sizes_of_the_others(Device& device) {
  Case pack = small_heads({}, 200, 40000);
  pack.gradients.clear();
  pack.arrays.erase("d_out");
  const auto first_sequence = [&](int64_t queries, int64_t keys) {
    Case cut = pack;
    for (const auto& [name, tokens] : {std::pair{"q", queries}, {"k", keys}, {"v", keys}}) {
      cut.arrays[name].shape[0] = tokens;
    }
    cut.with("q_starts", array_of(DType::kInt32, {3}, {0, 3, static_cast<double>(queries)}));
    cut.with("kv_starts", array_of(DType::kInt32, {3}, {0, 1300, 1310}));
    std::vector<double> out = run(cut, device).at("out").values();
    out.resize(size_t{3} * 2 * 32);
    return out;
  };
  const std::vector<double> beside_little = first_sequence(4, 1310);
  EXPECT_EQ(first_sequence(200, 1310), beside_little);
  EXPECT_EQ(first_sequence(4, 40000), beside_little);
}

void pages_may_lie_any_distance_apart(Device& device) {
  Random random(6);
  for (const auto& [q_len, page_size] : {std::pair{1, 16}, {20, 1}}) {
    Case problem = paged(small_heads({2}, q_len, 48), random, page_size);
    for (const char* name : {"k", "v"}) {
      const Array dense = problem[name];
      Array& spread = problem.arrays[name];
      spread.strides[0] += 4;
      spread.storage.assign(dense.storage.size() * 2, 0xff);
      spread.fill([&](const Shape& at) { return dense.get(at); });
    }
    check(problem, device);
  }
}

// The CPU raises unless it is asked for NaN. Returns the results.
Arrays run_faulty(const Case& problem, Device& device, const char* message) {
  Call call(problem, device);
  if (device.id().type == TRUEATTN_CPU) {
    EXPECT_EQ(call.forward(), TRUEATTN_INVALID_VALUE);
    EXPECT_THAT(trueattn_last_error(), HasSubstr(message));
    EXPECT_EQ(trueattn_attention_check_indices(&call.inputs), TRUEATTN_INVALID_VALUE);
    call.inputs.flags |= TRUEATTN_NAN_FOR_BAD_INDICES;
  }
  EXPECT_EQ(call.forward(), TRUEATTN_OK);
  EXPECT_EQ(call.backward(), TRUEATTN_OK);
  return call.results();
}

int64_t nans_in(const Array& array) {
  return std::ranges::count_if(array.values(), [](double x) { return std::isnan(x); });
}

void bad_indices_give_an_error_or_nan(Device& device) {
  Case problem = small_heads({}, 60, 60);
  const auto starts = [](const std::vector<double>& values) {
    return array_of(DType::kInt32, {3}, values);
  };
  const Array good = starts({0, 20, 60});
  for (const Array& bad : {starts({0, 40, 20}), starts({-1, 20, 60}), starts({0, 20, 1 << 30})}) {
    for (const bool in_keys : {false, true}) {
      problem.with("q_starts", in_keys ? good : bad).with("kv_starts", in_keys ? bad : good);
      const Arrays results = run_faulty(problem, device, in_keys ? "kv_starts[" : "q_starts[");
      for (const char* name : {"out", "lse", "d_q", "d_k", "d_v"})
        EXPECT_EQ(nans_in(results.at(name)), results.at(name).size()) << name;
    }
  }

  Random random(5);
  problem.with("q_starts", good)
      .with("kv_starts", good)
      .with("bias", random.noise(problem.type(), {39, 40}));
  Arrays results = run_faulty(problem, device, "bias is too short");
  EXPECT_EQ(nans_in(results.at("out")), 40 * 2 * 32);
  EXPECT_EQ(nans_in(results.at("d_k")), 40 * 32);
  EXPECT_EQ(nans_in(results.at("d_bias")), 39 * 40);

  problem = paged(small_heads({2}, 20, 48), random, 16);
  for (const double page : {-1, 7}) {
    problem.arrays["page_table"].set({1, 2}, page);
    results = run_faulty(problem, device, "page_table holds");
    for (const char* name : {"out", "d_q"}) {
      EXPECT_EQ(nans_in(results.at(name)), 20 * 2 * 32) << name;
      EXPECT_FALSE(std::isnan(results.at(name).get({0, 19, 1, 31}))) << name;
    }
  }
}

}  // namespace

std::vector<Trap> with_sequence_traps(std::vector<Trap> others) {
  others.insert(others.end(), {
                                  TRAP(sequences_of_very_different_lengths),
                                  TRAP(packs_with_no_tokens_or_sequences),
                                  TRAP(a_serving_step_with_one_long_prompt),
                                  TRAP(segments_in_any_order),
                                  TRAP(rows_have_the_bits_of_the_whole_pass),
                                  TRAP(a_sequence_ignores_the_sizes_of_the_others),
                                  TRAP(pages_may_lie_any_distance_apart),
                                  TRAP(bad_indices_give_an_error_or_nan),
                              });
  return others;
}

}  // namespace trueattn::testing
