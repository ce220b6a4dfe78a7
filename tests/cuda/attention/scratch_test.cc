// The bounded scratch: slabs of the stored dS, and masks too large to keep as bits.
#include "attention/portable_test.h"
#include "support/reference.h"

namespace trueattn::testing {
namespace {

constexpr const char* kLimit = "TRUEATTN_CUDA_SCRATCH_BYTES";

class Scratch : public PortableTest {
 protected:
  // Slabs may change the order of the sums that they share, and nothing else.
  void check_in_slabs(const Case& problem, std::initializer_list<i64> limits,
                      std::initializer_list<const char*> unchanged) {
    const Arrays whole = run(problem, device_);
    for (const i64 limit : limits) {
      SCOPED_TRACE(limit);
      const ScopedVariable scratch(kLimit, std::to_string(limit).c_str());
      int launches = 0;
      emulator::controls().schedule = emulator::Schedule::numbered(limit);
      emulator::controls().on_launch = [&](const emulator::Launch& launch) {
        launches += launch.symbol.ends_with("backward") ? 1 : 0;
      };
      const Arrays slabed = run(problem, device_);
      emulator::controls().on_launch = nullptr;
      EXPECT_TRUE(launches > 1 || !emulated());
      expect_matches_reference(problem, slabed);
      for (const char* name : unchanged) {
        EXPECT_TRUE(whole.at(name).storage == slabed.at(name).storage) << name;
      }
    }
  }
};

// One head's dS takes 20 x 264 x 2 = 10,560 bytes, so the limits cut keys, heads and entries.
TEST_F(Scratch, SlabsServeEveryShapeOfBias) {
  for (const Shape& shape : {Shape{1, 4, 20, 259},
                             {3, 1, 20, 259},
                             {3, 4, 20, 259},
                             {20, 259},
                             {4, 1, 259},
                             {3, 1, 20, 1}}) {
    Case problem = small_heads({3}, 20, 259, 4, 2).with("bias", noise(shape));
    problem.with("kv_lengths", array_of(DType::kInt32, {3}, {259, 100, 200}));
    check_in_slabs(problem, {5001, 33002, 90007}, {"d_q", "d_k", "d_v"});
  }
}

TEST_F(Scratch, SlabsAddToKeysThatTheBatchShares) {
  Case problem = small_heads({2, 3}, 20, 136, 4, 2).with("bias", noise({2, 1, 4, 20, 136}));
  problem.with("k", noise({3, 136, 2, 32})).with("v", noise({2, 1, 136, 2, 32}));
  check_in_slabs(problem, {1, 11002, 50005}, {"d_q"});
}

TEST_F(Scratch, FullGradientTakesDsItselfUnlessItsAddressIsOdd) {
  Case problem = small_heads({2}, 140, 264, 2, 2).with("bias", noise({2, 2, 140, 264}));
  problem.causal = true;
  problem.q_offset = 0;
  const Arrays direct = run(problem, device_);
  expect_matches_reference(problem, direct);

  Call call(problem, device_);
  std::vector<u16> shifted(direct.at("d_bias").size() + 1, 0xffff);
  u16* const buffer = device_.upload(shifted);
  call.tensor("d_bias").data = buffer + 1;
  ASSERT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
  ASSERT_EQ(call.backward(), TRUEATTN_OK) << trueattn_last_error();
  Array d_bias = direct.at("d_bias");
  device_.download(d_bias.storage.data(), buffer + 1, d_bias.storage.size());
  EXPECT_EQ(d_bias.values(), direct.at("d_bias").values());
}

TEST_F(Scratch, MaskWhoseBitsDoNotFitIsReadAsItIs) {
  Random random(1);
  Case problem = small_heads({2}, 140, 272, 2, 2);
  problem.with("mask", Array(DType::kBool, {2, 1, 140, 272}).fill([&](const Shape& at) {
    return at[3] < 128 ? at[0] == 0 : random.chance(0.5);
  }));
  const Arrays from_bits = run(problem, device_);
  expect_matches_reference(problem, from_bits);
  const ScopedVariable scratch(kLimit, "0");
  expect_same_bits(from_bits, run(problem, device_));
}

TEST_F(Scratch, DecodingFoldsTheChunksWhoseSumsDoNotFit) {
  Case problem = small_heads({2}, 3, 1700, 4, 2);
  problem.row_invariant = true;
  problem.gradients.clear();
  const auto workspace = [&] {
    Call call(problem, device_);
    EXPECT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
    return call.context.workspace_bytes;
  };
  const Arrays from_splits = run(problem, device_);
  const size_t with_splits = workspace();
  const ScopedVariable scratch(kLimit, "20000");
  expect_same_bits(from_splits, run(problem, device_));
  EXPECT_LT(workspace() + 10000, with_splits);
}

TEST_F(Scratch, BadLimitIsNamed) {
  for (const char* limit : {"-1", "12 MiB", "268435457", "99999999999999999999"}) {
    const ScopedVariable scratch(kLimit, limit);
    const Case problem = small_heads({1}, 2, 2);
    EXPECT_EQ(Call(problem, device_).forward(), TRUEATTN_INVALID_VALUE);
    EXPECT_TRUE(
        std::string(trueattn_last_error()).starts_with(kLimit + std::string(" is ") + limit));
  }
}

TEST_F(Scratch, WorkspaceGrowsWithTheLengthAndNotItsSquare) {
  constexpr int64_t kLength = 1 << 17;
  const Case problem = small_heads({2}, 2, 2, 2, 2).with("bias", noise({2, 1, 1, 2}));
  Call call(problem, device_);
  std::list<Shape> shapes;
  const auto lengthen = [&](const char* name, int axis) {
    trueattn_tensor& tensor = call.tensor(name);
    Shape& shape = shapes.emplace_back(tensor.shape, tensor.shape + tensor.ndim);
    shape[axis] = kLength;
    tensor.shape = shape.data();
    tensor.strides = nullptr;
  };
  for (const char* name : {"q", "k", "v", "out", "out_residue", "d_out", "d_q", "d_k", "d_v"})
    lengthen(name, 1);
  for (const char* name : {"lse", "d_lse", "row_stats"}) lengthen(name, 2);
  for (const char* name : {"bias", "d_bias"}) lengthen(name, 3);
  size_t bytes = 0;
  ASSERT_EQ(trueattn_attention_backward_workspace(&call.inputs, &call.outputs, &call.gradients,
                                                  &call.context, &bytes),
            TRUEATTN_OK)
      << trueattn_last_error();
  const i64 float_copy_of_q = kLength * 2 * 2 * 32 * 4;
  EXPECT_LE(bytes, (256 << 20) + 2 * float_copy_of_q);
}

}  // namespace
}  // namespace trueattn::testing
