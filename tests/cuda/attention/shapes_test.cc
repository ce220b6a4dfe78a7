// Every tile shape, and the extremes of the sizes that the portable kernels take.
#include <algorithm>
#include <cmath>

#include "attention/portable_test.h"
#include "support/reference.h"

namespace trueattn::testing {
namespace {

using Shapes = PortableTest;

constexpr DType kBf16 = DType::kBFloat16;

Case with_every_option(Case problem) {
  const Array ids(DType::kInt32, {problem.q_len()});
  problem.with("bias", {sum_type(problem.type()), {problem.q_len(), problem.kv_len()}});
  problem.with("alibi_slopes", {DType::kFloat32, {}})
      .with("q_segment_ids", ids)
      .with("kv_segment_ids", ids);
  problem.softcap = 1;
  problem.dropout = 0.5;
  return problem;
}

TEST_F(Shapes, SomeTileFitsTheLargestHeadsWithEveryOption) {
  if (!emulated()) GTEST_SKIP() << "only the emulator has every size of shared memory";
  emulator::controls().dry_run = true;
  for (const int architecture : {80, 86, 90}) {
    CudaDevice device(gpu_with(architecture).value_or(0));
    for (const DType type : {kBf16, DType::kFloat32, DType::kFloat64}) {
      for (const auto& [dim, v_dim] :
           {std::pair{128, 128}, {256, 256}, {576, 576}, {8192, 1}, {1, 8192}, {8192, 8192}}) {
        Case problem = with_every_option(plain_case(type, {{1}, 2, 2, 130, 1, dim, v_dim}));
        EXPECT_NO_THROW(run(problem, device)) << describe(problem);
        problem.dropout = 0;  // Decodes.
        problem.gradients.clear();
        EXPECT_NO_THROW(run(problem, device)) << describe(problem);
      }
    }
  }
}

struct HeadOnGpu {
  DType type;
  int64_t dim, v_dim;
  int architecture;
};

class Heads : public PortableTest, public ::testing::WithParamInterface<HeadOnGpu> {};

TEST_P(Heads, WalkSeveralTilesInBothPasses) {
  const auto [type, dim, v_dim, architecture] = GetParam();
  const int64_t length = dim > 256 ? 70 : 270;
  Case problem = plain_case(type, {{1}, length, length, 2, 1, dim, v_dim});
  problem.causal = true;
  check_attention(problem, gpu_with(architecture).value_or(gpu_ids().front()), dim);
}

INSTANTIATE_TEST_SUITE_P(
    Sizes, Heads,
    ::testing::Values(HeadOnGpu{kBf16, 64, 64, 86}, HeadOnGpu{kBf16, 128, 128, 80},
                      HeadOnGpu{DType::kFloat16, 128, 128, 89}, HeadOnGpu{kBf16, 256, 256, 90},
                      HeadOnGpu{kBf16, 192, 128, 100}, HeadOnGpu{kBf16, 576, 512, 120},
                      HeadOnGpu{DType::kFloat64, 575, 576, 86}));

TEST_F(Shapes, TheWidestHeadsGoThroughManySlices) {
  check(plain_case(kBf16, {{1}, 17, 9, 1, 1, 8192, 1031}));
}

TEST_F(Shapes, DecodingServesGroupsOfAnySize) {
  for (const Sizes& sizes :
       {Sizes{{2}, 5, 700, 14, 2, 32, 32}, Sizes{{1}, 1, 300, 130, 1, 32, 32},
        Sizes{{1}, 1, 300, 20, 1, 576, 512}, Sizes{{1}, 1, 16500, 1, 1, 32, 32}}) {
    Case problem = plain_case(kBf16, sizes);
    problem.gradients.clear();
    problem.causal = true;
    problem.q_offset = sizes.kv_len - sizes.q_len;
    check(problem);
  }
}

TEST_F(Shapes, DecodingTellsTheMasksOfAGroupApart) {
  Case problem = small_heads({1}, 2, 600, 3);
  problem.with("mask", Array(DType::kBool, {3, 1, 600}).fill([](const Shape& at) {
    return at[2] / 128 == at[0] || at[2] >= 512;
  }));
  problem.gradients.clear();
  check(problem);
}

TEST_F(Shapes, WalksGoPastThirtyTwoTiles) {
  check(small_heads({1}, 1100, 130, 4));
  check(small_heads({1}, 17, 4300));
}

TEST_F(Shapes, LargeGroupsAddTheirKeyGradientsInTurn) { check(small_heads({2}, 20, 140, 24, 2)); }

// Only the last entry has keys, which spares the emulator the other ones' products.
TEST_F(Shapes, EntriesAndHeadsMayPass65535) {
  constexpr int64_t kCount = 65537;
  Case entries = small_heads({kCount}, 1, 2);
  entries.with("kv_lengths", Array(DType::kInt32, {kCount}).fill([](const Shape& at) {
    return at[0] == kCount - 1 ? 2 : 0;
  }));
  for (Case problem : {entries, small_heads({1}, 1, 2, kCount)}) {
    if (emulated()) problem.gradients.clear();
    expect_matches_reference(problem, run(problem, device_));
  }
}

TEST_F(Shapes, OffsetsMayPass32Bits) {
  const Case problem = small_heads({1}, 20, 3);
  const Arrays expected = run(problem, device_);
  Call call(problem, device_);
  constexpr int64_t kRowStride = (int64_t{1} << 30) + 8;
  constexpr size_t kRowBytes = 64;
  auto* const spread = static_cast<u16*>(device_.allocate(4 * kRowStride + 2 * kRowBytes));
  const Shape strides = {0, kRowStride, 0, 1};
  for (const auto& [name, start] : {std::pair{"k", spread}, {"v", spread + 32}}) {
    for (int64_t row = 0; row < 3; ++row) {
      const void* from = problem[name].storage.data() + row * kRowBytes;
      const auto to = reinterpret_cast<u64>(start + row * kRowStride);
      device_.with_context([&] { call_driver("cuMemcpyHtoD_v2", to, from, kRowBytes); });
    }
    call.tensor(name).data = start;
    call.tensor(name).strides = strides.data();
  }
  ASSERT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
  ASSERT_EQ(call.backward(), TRUEATTN_OK) << trueattn_last_error();
  expect_same_bits(expected, call.results());
}

// A product with such a tile would spread its NaN.
TEST_F(Shapes, HiddenTilesAreNotMultiplied) {
  const auto is_seen = [](const Shape& at) { return at.back() / 128 != 1; };
  Case plain = small_heads({1}, 130, 384);
  for (const char* name : {"k", "v"}) {
    Array& array = plain.arrays.at(name);
    array.fill([&](const Shape& at) { return is_seen({at[1]}) ? array.get(at) : NAN; });
  }
  Case windowed = plain;
  windowed.window_left = 0;
  windowed.q_offset = 256;
  Case segmented = plain;
  segmented.with("q_segment_ids", array_of(DType::kInt32, {130}, std::vector<double>(130, 1)))
      .with("kv_segment_ids", Array(DType::kInt32, {384}).fill(is_seen));
  Case masked = plain;
  masked.with("mask", Array(DType::kBool, {130, 384}).fill(is_seen));
  for (const Case& problem : {windowed, segmented, masked}) {
    const Arrays results = run(problem, device_);
    for (const char* name : {"out", "d_q", "d_k", "d_v"}) {
      const std::vector<double> values = results.at(name).values();
      EXPECT_TRUE(std::ranges::none_of(values, [](double x) { return std::isnan(x); })) << name;
    }
  }
}

TEST_F(Shapes, NewLengthsCompileNothing) {
  if (!emulated()) GTEST_SKIP() << "only the emulator counts compiles";
  const auto run_lengths = [&](int64_t q_len, int64_t kv_len) {
    run(small_heads({2}, q_len, kv_len).with("bias", noise({2, 1, q_len, kv_len})), device_);
  };
  emulator::controls().dry_run = true;
  run_lengths(64, 64);
  run_lengths(2, 64);
  const int compiled = emulator::compile_count();
  for (const auto& [q_len, kv_len] : {std::pair{17, 1}, {301, 173}, {16, 4173}, {3, 255}})
    run_lengths(q_len, kv_len);
  EXPECT_EQ(emulator::compile_count(), compiled);
}

}  // namespace
}  // namespace trueattn::testing
