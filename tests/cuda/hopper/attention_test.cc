// The Hopper kernels against the reference, through the C ABI.
#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>

#include "support/attention_check.h"
#include "support/reference.h"
#include "support/scoped_variable.h"
#include "support/sequences.h"

namespace trueattn::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kF16 = DType::kFloat16;
constexpr DType kF32 = DType::kFloat32;

class Hopper : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_with(90)) GTEST_SKIP() << "needs an sm_90 GPU";
    emulator::controls().on_launch = [this](const emulator::Launch& launch) {
      if (launch.symbol == "trueattn_hopper_forward") ++forward_launches_;
      if (launch.symbol == "trueattn_hopper_backward") ++backward_launches_;
    };
  }

  // Only the emulator tells which kernels ran.
  void expect_launched(bool forward, bool backward) {
    if (!emulated()) return;
    EXPECT_EQ(std::exchange(forward_launches_, 0) > 0, forward);
    EXPECT_EQ(std::exchange(backward_launches_, 0) > 0, backward);
  }

  void check(const Case& problem, bool forward = true, bool backward = true) {
    check_attention(problem, *gpu_with(90), schedule_++);
    SCOPED_TRACE(describe(problem));
    expect_launched(forward, backward);
  }

  static Arrays results_of(const Case& problem) {
    CudaDevice device(*gpu_with(90));
    return run(problem, device);
  }

  Array noise(DType type, const Shape& shape) { return random_.noise(type, shape); }

  uint64_t schedule_ = 0;

 private:
  ScopedVariable not_forced_{"TRUEATTN_CUDA_PORTABLE", "0"};
  Random random_{7};
  int forward_launches_ = 0, backward_launches_ = 0;
};

Case causal(Case problem) {
  problem.causal = true;
  problem.q_offset = problem.kv_len() - problem.q_len();
  return problem;
}

Case with_dropout(Case problem) {
  problem.dropout = 0.25;
  problem.seed = 11;
  return problem;
}

Case without(const std::string& gradient, Case problem) {
  problem.gradients.erase(gradient);
  return problem;
}

// Sets lengths for a batch of one axis, and fills what lies past them with NaN.
Case padded(Case problem, const std::vector<double>& q_lengths,
            const std::vector<double>& kv_lengths) {
  const auto spoil = [&](const std::string& name,
                         const std::function<bool(const Shape&)>& padding) {
    if (problem.find(name) == nullptr) return;
    Array& array = problem.arrays.at(name);
    array.fill([&](const Shape& at) { return padding(at) ? NAN : array.get(at); });
  };
  const auto past = [](const std::vector<double>& lengths, const Shape& at, int axis) {
    return static_cast<double>(at[axis]) >= lengths[at[0]];
  };
  for (const char* name : {"q", "d_out"}) {
    spoil(name, [&](const Shape& at) { return past(q_lengths, at, 1); });
  }
  for (const char* name : {"k", "v"}) {
    spoil(name, [&](const Shape& at) { return past(kv_lengths, at, 1); });
  }
  spoil("bias", [&](const Shape& at) { return past(q_lengths, at, 2) || past(kv_lengths, at, 3); });
  return problem.with("q_lengths", array_of(DType::kInt32, problem.batch(), q_lengths))
      .with("kv_lengths", array_of(DType::kInt64, problem.batch(), kv_lengths));
}

// The emulator has four multiprocessors, so each block takes several items.
TEST_F(Hopper, HeadSize128) {
  check(plain_case(kBf16, {{2}, 200, 333, 2, 2, 128, 128}));
  check(causal(plain_case(kBf16, {{1}, 530, 530, 4, 2, 128, 128}, 1, Layout::kSwapped)));
  Case window = causal(plain_case(kBf16, {{1}, 700, 800, 1, 1, 128, 128}));
  window.window_left = 140;
  check(window);
  check(padded(plain_case(kBf16, {{4}, 150, 270, 1, 1, 128, 128}), {150, 3, 0, 128},
               {129, 270, 5, 0}));
}

TEST_F(Hopper, HeadSize64WithDropout) {
  check(with_dropout(causal(plain_case(kBf16, {{2}, 401, 401, 2, 1, 64, 64}))));
  check(with_dropout(plain_case(kBf16, {{3}, 1, 1, 2, 2, 64, 64})));
}

TEST_F(Hopper, AScaleOfEachEntryMayBeNegativeOrZero) {
  const Array scales = array_of(kF32, {3}, {0.2, -0.1, 0});
  check(causal(plain_case(kBf16, {{3}, 150, 200, 2, 1, 64, 64})).with("scales", scales));
}

TEST_F(Hopper, ShortSequencesKeepIdleConsumersInStep) {
  for (const int64_t length : {17, 65, 129}) {
    check(with_dropout(plain_case(kBf16, {{5}, length, 300, 2, 2, 64, 64})));
  }
}

TEST_F(Hopper, BiasOfEveryRowLengthAndSharing) {
  // Stored straight into d_bias; copied and summed; shared by the heads too.
  for (const Shape& shape : {Shape{2, 2, 200, 264}, Shape{1, 2, 200, 261}, Shape{1, 1, 131, 261}}) {
    Case problem = with_dropout(plain_case(kBf16, {{2}, shape[2], shape[3], 2, 2, 64, 64}));
    check(causal(problem.with("bias", noise(kBf16, shape))));
  }
  Case problem = with_dropout(plain_case(kBf16, {{2}, 140, 261, 2, 1, 64, 64}));
  check(padded(problem.with("bias", noise(kBf16, {2, 2, 140, 261})), {130, 9}, {200, 261}));
}

TEST_F(Hopper, HeadSize32WithABiasAndAKeyMask) {
  Case problem = plain_case(kF16, {{3}, 256, 256, 2, 2, 32, 32});
  Array mask = noise(kF32, {3, 1, 1, 256});
  problem.with("bias", noise(kF16, {1, 2, 256, 256}))
      .with("mask", Array(DType::kBool, mask.shape).fill([&](const Shape& at) {
        return mask.get(at) > -1.2 ? 1 : 0;
      }));
  check(problem);
}

TEST_F(Hopper, MaskOfEveryPairWithItsBitsAndWithout) {
  Case problem = with_dropout(plain_case(kBf16, {{1}, 200, 300, 2, 1, 128, 128}));
  const Array draws = noise(kF32, {2, 200, 300});
  // Hidden, full and partial tiles, which differ between the heads of a group.
  problem.with("mask", Array(DType::kBool, draws.shape).fill([&](const Shape& at) {
    return std::array{0, 1, draws.get(at) > 0 ? 1 : 0}[(at[0] + at[1] / 128 + at[2] / 128) % 3];
  }));
  check(problem);
  const ScopedVariable no_room("TRUEATTN_CUDA_SCRATCH_BYTES", "1");
  check(problem);
}

// One head's dS takes 140 x 264 x 2 bytes, so the limits cut keys, heads and entries.
TEST_F(Hopper, StoredGradientGoesThroughTheScratchInChunks) {
  Case problem = with_dropout(causal(plain_case(kBf16, {{3}, 140, 261, 2, 2, 64, 64})));
  problem.with("bias", noise(kBf16, {1, 2, 140, 261}));
  const Arrays whole = results_of(problem);
  for (const char* bytes : {"1", "80000", "310000"}) {
    const ScopedVariable limit("TRUEATTN_CUDA_SCRATCH_BYTES", bytes);
    check(problem);
    const Arrays chunked = results_of(problem);
    for (const char* name : {"d_q", "d_k", "d_v"}) {
      EXPECT_TRUE(chunked.at(name).storage == whole.at(name).storage) << name << " with " << bytes;
    }
  }
}

// Tiles of keys skip tiles of queries, so dQ's turn passes over gaps.
TEST_F(Hopper, SegmentsThatRecur) {
  const auto ids = Array(DType::kInt32, {900}).fill([](const Shape& at) {
    return static_cast<double>(at[0] / 260 % 2);
  });
  Case problem = plain_case(kBf16, {{1}, 900, 900, 1, 1, 32, 32});
  check(problem.with("q_segment_ids", ids).with("kv_segment_ids", ids));
}

TEST_F(Hopper, WideHeads) {
  check(padded(causal(plain_case(kBf16, {{2}, 150, 200, 2, 1, 256, 256})), {150, 70}, {170, 200}));
  Case problem = with_dropout(plain_case(kF16, {{1}, 140, 140, 2, 2, 192, 128}));
  check(problem.with("bias", noise(kF16, {2, 140, 140})));
}

// Shared memory then has room for only one stage of most buffers.
TEST_F(Hopper, WidestHeadsWithTheMostOperands) {
  Case problem = with_dropout(plain_case(kBf16, {{1}, 150, 200, 1, 1, 256, 256}));
  const Array bias = noise(kF32, {150, 200});
  problem.with("bias", bias)
      .with("alibi_slopes", array_of(kF32, {1}, {0.01}))
      .with("mask", Array(DType::kBool, bias.shape).fill([&](const Shape& at) {
        return bias.get(at) < 1 ? 1 : 0;
      }));
  problem.q_offset = 0;
  check(problem);
}

TEST_F(Hopper, SoftCapWithATrainedBias) {
  Case problem = plain_case(kBf16, {{1}, 150, 200, 2, 2, 80, 80});
  problem.softcap = 2;
  check(problem.with("bias", noise(kF32, {2, 150, 200})));
  // dQ's turn then passes from one launch to the next.
  const ScopedVariable no_room("TRUEATTN_CUDA_SCRATCH_BYTES", "1");
  check(problem);
}

// A row of the lowest float averages its values, and a row of -inf sees nothing.
TEST_F(Hopper, ExtremeBias) {
  Case problem = plain_case(kBf16, {{1}, 70, 140, 1, 1, 64, 64});
  problem.arrays.at("q").fill([](const Shape&) { return 0; });
  problem.with("bias", Array(kF32, {70, 140}).fill([](const Shape& at) {
    return std::array{-3.4e38, -1e9, -HUGE_VAL, at[1] == 139 ? 1e30 : 0}[at[0] % 4];
  }));
  check(without("d_bias", problem));
}

TEST_F(Hopper, OneRowOfBiasServesAllQueries) {
  Case problem = plain_case(kBf16, {{2}, 140, 141, 2, 2, 64, 64});
  check(without("d_bias", problem.with("bias", noise(kBf16, {2, 1, 1, 141}))));
}

TEST_F(Hopper, BlocksShareTheGradientOfBroadcastKeys) {
  Case problem = plain_case(kBf16, {{2, 2}, 70, 150, 10, 1, 32, 32});
  check(
      problem.with("k", noise(kBf16, {2, 1, 150, 1, 32})).with("v", noise(kBf16, {2, 150, 1, 32})));
}

TEST_F(Hopper, AnEntrysBitsDoNotDependOnTheOthers) {
  const Case whole = causal(plain_case(kBf16, {{3}, 300, 300, 2, 1, 128, 128}));
  Case last = causal(plain_case(kBf16, {{1}, 300, 300, 2, 1, 128, 128}));
  for (auto& [name, array] : last.arrays) {
    array.fill([&, &from = whole[name]](Shape at) {
      at[0] = 2;
      return from.get(at);
    });
  }
  const Arrays together = results_of(whole);
  for (const auto& [name, alone] : results_of(last)) {
    const std::vector<double> all = together.at(name).values();
    EXPECT_EQ(std::vector(all.end() - alone.size(), all.end()), alone.values()) << name;
  }
  expect_launched(true, true);
}

// Plans are made and checked, but nothing is compiled or run.
TEST_F(Hopper, LeavesToThePortableKernelsWhatItCannotAddress) {
  if (!emulated()) GTEST_SKIP() << "only the emulator tells which kernels ran";
  emulator::controls().dry_run = true;
  const auto expect = [&](const Case& problem, bool forward, bool backward) {
    SCOPED_TRACE(describe(problem));
    results_of(problem);
    expect_launched(forward, backward);
  };
  const Sizes sizes{{2}, 40, 40, 2, 2, 64, 64};
  for (const Layout layout : {Layout::kTransposed, Layout::kUnaligned, Layout::kReversed}) {
    expect(plain_case(kBf16, sizes, 0, layout), false, false);
    expect(plain_case(kBf16, sizes).with("bias", {kBf16, {2, 40, 40}, layout}), true, true);
    expect(plain_case(kBf16, sizes).with("d_out", {kBf16, {2, 40, 2, 64}, layout}), true, false);
  }
  expect(plain_case(kF32, sizes), false, false);
  expect(plain_case(kBf16, {{2}, 40, 40, 2, 2, 20, 20}), false, false);
  expect(plain_case(kBf16, {{2}, 40, 40, 2, 2, 264, 264}), false, false);
  expect(plain_case(kBf16, {{2}, 1, 40, 2, 2, 64, 64}), false, true);
  expect(plain_case(kBf16, sizes).with("bias", {kBf16, {40, 1}}), false, false);
  const ScopedVariable forced("TRUEATTN_CUDA_PORTABLE", "1");
  expect(plain_case(kBf16, sizes), false, false);
}

Choices addressable_choices() {
  Choices choices;
  choices.types = {kBf16, kF16};
  choices.lengths = {17, 31, 63, 64, 65, 97, 128, 130, 193, 256, 259, 400};
  choices.dims = {8, 32, 32, 40, 64, 64, 64, 80, 96, 128, 128, 128, 136, 192, 256};
  choices.layouts = {Layout::kDense, Layout::kSwapped};
  choices.packed = choices.paged = choices.row_invariant = 0;
  return choices;
}

// Whether the Hopper kernels take such a problem's forward and backward pass.
std::pair<bool, bool> passes_served(const Case& problem) {
  const auto wants = [&](const char* name) { return problem.gradients.contains(name); };
  const Array* bias = problem.find("bias");
  const bool bias_has_rows = bias == nullptr || (!bias->shape.empty() && bias->shape.back() > 1);
  const bool needs_scores = wants("d_q") || wants("d_k") || wants("d_v") || wants("d_bias");
  const auto width = [](int64_t size) { return size <= 32 ? 32 : round_up(size, 64); };
  const bool wide = problem.dim() > 128 || width(problem.dim()) + width(problem.v_dim()) > 256;
  const bool lacks_room = wide && problem.softcap && wants("d_bias") && wants("d_q");
  return {bias_has_rows, bias_has_rows && needs_scores && !lacks_room};
}

TEST_F(Hopper, TrainsOnPackedSequences) {
  Random random(1);
  Case problem = plain_case(kBf16, {{6}, 300, 390, 2, 1, 64, 64});
  problem = with_lengths(problem, {1, 0, 300, 7, 130, 64}, {390, 9, 300, 0, 129, 64});
  problem.causal = true;
  for (int draw = 0; draw < 2; ++draw) check(packed(problem, random));
  check(packed(with_dropout(problem).with("bias", noise(kBf16, {2, 300, 390})), random));
  check(packed(with_lengths(causal(plain_case(kBf16, {{2}, 2, 9, 2, 1, 64, 64})), {1, 2}, {9, 4}),
               random));
  problem.row_invariant = true;
  check(packed(problem, random), false, true);
}

TEST_F(Hopper, AShapeFitsEveryMixOfOptions) {
  if (!emulated()) GTEST_SKIP() << "only the emulator tells which kernels ran";
  emulator::controls().dry_run = true;
  Choices choices = addressable_choices();
  choices.lengths = {17, 24};
  for (uint64_t seed = 0; seed < 600; ++seed) {
    const Case problem = random_case(seed, choices);
    SCOPED_TRACE(describe(problem));
    results_of(problem);
    const auto [forward, backward] = passes_served(problem);
    expect_launched(forward, backward);
  }
}

class HopperRandom : public Hopper, public ::testing::WithParamInterface<int> {};

TEST_P(HopperRandom, MatchesTheReferenceWithTheSameBitsInAnyOrder) {
  Choices choices = addressable_choices();
  choices.packed = 0.35;
  const Case problem = random_case(1000 + GetParam(), choices);
  // Which kernels take a packed problem also depends on the lengths that were drawn.
  if (problem.padded) return check_attention(problem, *gpu_with(90), GetParam());
  const auto [forward, backward] = passes_served(problem);
  schedule_ = GetParam();
  check(problem, forward, backward);
}

// Nearly all of the time goes into compiling each problem's kernels for the emulator.
int random_case_count() {
  const char* count = std::getenv("TRUEATTN_TEST_CASES");
  return count == nullptr ? 20 : std::stoi(count);
}

INSTANTIATE_TEST_SUITE_P(Seed, HopperRandom, ::testing::Range(0, random_case_count()));

}  // namespace
}  // namespace trueattn::testing
