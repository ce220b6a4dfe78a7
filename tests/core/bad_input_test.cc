// Whatever is wrong with a call, it returns a status and a message that names the cause.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "support/run.h"

namespace trueattn::testing {
namespace {

using ::testing::HasSubstr;
constexpr DType kF32 = DType::kFloat32;

// A Call points into its Case, which must outlive it.
const Case& small_case() {
  static const Case kCase = plain_case(kF32, {{2}, 6, 5, 4, 2, 8, 8});
  return kCase;
}

void expect_refusal(trueattn_status status, const std::string& words,
                    trueattn_status expected = TRUEATTN_INVALID_VALUE) {
  EXPECT_EQ(status, expected) << words;
  EXPECT_THAT(trueattn_last_error(), HasSubstr(words));
}

void expect_spoiled(const std::string& words, const std::function<void(Call&)>& spoil,
                    trueattn_status expected = TRUEATTN_INVALID_VALUE) {
  Device cpu;
  Call call(small_case(), cpu);
  spoil(call);
  const trueattn_status status = call.forward();
  expect_refusal(status == TRUEATTN_OK ? call.backward() : status, words, expected);
}

void expect_array_refused(const std::string& words, const char* name, const Array& array,
                          trueattn_status expected = TRUEATTN_INVALID_VALUE) {
  Device cpu;
  expect_refusal(Call(Case(small_case()).with(name, array), cpu).forward(), words, expected);
}

TEST(BadInput, MalformedStructs) {
  expect_spoiled("inputs.struct_size is 0", [](Call& c) { c.inputs.struct_size = 0; });
  expect_spoiled("outputs.struct_size is 16", [](Call& c) { c.outputs.struct_size = 16; });
  expect_spoiled("gradients.struct_size", [](Call& c) { c.gradients.struct_size = ~size_t{0}; });
  expect_spoiled("context.struct_size", [](Call& c) { c.context.struct_size = 1; });
  expect_spoiled("threads is -1", [](Call& c) { c.context.threads = -1; });
  expect_spoiled("context.flags is 2", [](Call& c) { c.context.flags = 2; });
  expect_spoiled("flags is 256", [](Call& c) { c.inputs.flags = 256; });
  expect_spoiled("k is missing", [](Call& c) { c.inputs.k = nullptr; });
  expect_spoiled("out is missing", [](Call& c) { c.outputs.out = nullptr; });
  expect_spoiled("row_stats is missing", [](Call& c) { c.outputs.row_stats = nullptr; });
  expect_spoiled("d_out is missing", [](Call& c) { c.gradients.d_out = nullptr; });
  expect_spoiled("bias is missing", [](Call& c) { c.gradients.d_bias = c.gradients.d_q; });
  expect_spoiled("q_dropout_words is missing", [](Call& c) { c.inputs.dropout = 0.5; });
}

TEST(BadInput, NullArguments) {
  Device cpu;
  Call call(small_case(), cpu);
  expect_refusal(trueattn_attention_forward(nullptr, &call.outputs, nullptr), "inputs is NULL");
  expect_refusal(trueattn_attention_forward(&call.inputs, nullptr, nullptr), "outputs is NULL");
  expect_refusal(trueattn_attention_backward(&call.inputs, &call.outputs, nullptr, nullptr),
                 "gradients is NULL");
  expect_refusal(
      trueattn_attention_forward_workspace(&call.inputs, &call.outputs, nullptr, nullptr),
      "bytes is NULL");
  expect_refusal(trueattn_attention_forward(&call.inputs, &call.outputs, nullptr),
                 "workspace has 0 bytes");
  expect_refusal(trueattn_dropout_words(nullptr, nullptr), "arguments is NULL");
  expect_refusal(trueattn_describe_device({TRUEATTN_CPU, 0}, nullptr), "description is NULL");
  expect_refusal(trueattn_select_cpu_instruction_set("mmx"), "\"mmx\"");
}

TEST(BadInput, Tangents) {
  Case problem = plain_case(DType::kFloat16, {{2}, 6, 5, 4, 2, 8, 8});
  problem.directions = {{"q", "k"}, {"v"}};
  const auto expect = [&](const std::string& words, const std::function<void(Call&)>& spoil) {
    Device cpu;
    Call call(problem, cpu);
    ASSERT_EQ(call.forward(), TRUEATTN_OK);
    spoil(call);
    trueattn_status status = call.forward_tangent(0);
    if (status == TRUEATTN_OK) status = call.second_tangent();
    expect_refusal(status == TRUEATTN_OK ? call.backward_tangent() : status, words);
  };
  expect("tangents.struct_size is 0", [](Call& c) { c.directions[0].struct_size = 0; });
  expect("row_stats is missing", [](Call& c) { c.outputs.row_stats = nullptr; });
  expect("out is missing", [](Call& c) { c.output_tangents[0].out = nullptr; });
  expect("t_q has shape (2, 5, 2, 8)", [](Call& c) { c.directions[0].t_q = c.inputs.k; });
  expect("expected it with t_bias", [](Call& c) { c.directions[0].t_bias = c.inputs.q; });
  expect("t_lse is missing", [](Call& c) { c.directions[1].t_lse = nullptr; });
  expect("t_out is missing", [](Call& c) { c.directions[0].t_out = nullptr; });
  expect("t_out_residue is missing", [](Call& c) { c.directions[0].t_out_residue = nullptr; });
}

TEST(BadInput, MalformedTensors) {
  static const Shape kNegative = {2, -6, 4, 8};
  static const Shape kVast = {int64_t{1} << 62, 6, 4, 8};
  static const Shape kOverlapping = {192, 8, 8, 1};
  expect_spoiled("q has -1 axes", [](Call& c) { c.tensor("q").ndim = -1; });
  expect_spoiled("q has 99 axes", [](Call& c) { c.tensor("q").ndim = 99; });
  expect_spoiled("q has shape (2, 6)", [](Call& c) { c.tensor("q").ndim = 2; });
  expect_spoiled("v has a NULL shape", [](Call& c) { c.tensor("v").shape = nullptr; });
  expect_spoiled("expected sizes >= 0", [](Call& c) { c.tensor("q").shape = kNegative.data(); });
  expect_spoiled("extent below", [](Call& c) { c.tensor("q").shape = kVast.data(); });
  expect_spoiled("extent below", [](Call& c) { c.tensor("q").strides = kVast.data(); });
  expect_spoiled("do not overlap", [](Call& c) { c.tensor("d_q").strides = kOverlapping.data(); });
  expect_spoiled("k has NULL data", [](Call& c) { c.tensor("k").data = nullptr; });
  expect_spoiled("multiple of 4 bytes", [](Call& c) { c.tensor("k").byte_offset = 2; });
  expect_spoiled("q has device type 7", [](Call& c) { c.tensor("q").device.type = 7; });
  expect_spoiled("v is on device cuda:0",
                 [](Call& c) { c.tensor("v").device.type = TRUEATTN_CUDA; });
  expect_spoiled(
      "with 4 lanes", [](Call& c) { c.tensor("q").dtype.lanes = 4; }, TRUEATTN_INVALID_TYPE);
  expect_spoiled(
      "code 200", [](Call& c) { c.tensor("q").dtype.code = 200; }, TRUEATTN_INVALID_TYPE);
}

TEST(BadInput, ShapesAndTypes) {
  expect_array_refused("k has shape (2, 5, 2, 7)", "k", Array(kF32, {2, 5, 2, 7}));
  expect_array_refused("k has shape (3, 5, 2, 8)", "k", Array(kF32, {3, 5, 2, 8}));
  expect_array_refused("head size is 8193", "v", Array(kF32, {2, 5, 2, 8193}));
  expect_array_refused("bias has shape (3, 6, 5)", "bias", Array(kF32, {3, 6, 5}));
  expect_array_refused("sinks has shape (1, 2, 4)", "sinks", Array(kF32, {1, 2, 4}));
  expect_array_refused("kv_segment_ids is missing", "q_segment_ids", Array(DType::kInt32, {6}));
  expect_array_refused("q_offset is missing", "alibi_slopes", Array(kF32, {4}));
  expect_array_refused("v has type float16; expected float32", "v",
                       Array(DType::kFloat16, {2, 5, 2, 8}), TRUEATTN_INVALID_TYPE);
  expect_array_refused("mask has type float32", "mask", Array(kF32, {5}), TRUEATTN_INVALID_TYPE);
}

TEST(BadInput, Scalars) {
  const auto given = [](uint64_t flag, auto field, auto value) {
    return [=](Call& c) {
      c.inputs.flags |= flag;
      c.inputs.*field = value;
    };
  };
  using Inputs = trueattn_attention_inputs;
  expect_spoiled("dropout is 1;", given(0, &Inputs::dropout, 1));
  expect_spoiled("dropout is nan", given(0, &Inputs::dropout, NAN));
  expect_spoiled("scale is 1e+300", given(TRUEATTN_HAS_SCALE, &Inputs::scale, 1e300));
  expect_spoiled("softcap is 0;", given(TRUEATTN_HAS_SOFTCAP, &Inputs::softcap, 0));
  expect_spoiled("softcap is 1e+37", given(TRUEATTN_HAS_SOFTCAP, &Inputs::softcap, 1e37));
  expect_spoiled("left bound is -1", given(TRUEATTN_HAS_WINDOW_LEFT, &Inputs::window_left, -1));
}

TEST(Structs, ANewerCallerIsAcceptedWhileItsNewFieldsAreZero) {
  Device cpu;
  const Call call(small_case(), cpu);
  struct {
    trueattn_attention_inputs known;
    int64_t added;
  } newer{call.inputs, 0};
  newer.known.struct_size = sizeof newer;
  EXPECT_EQ(trueattn_attention_check(&newer.known), TRUEATTN_OK);
  newer.added = 1;
  expect_refusal(trueattn_attention_check(&newer.known), "fields past byte");
}

TEST(Structs, AnOlderCallersContextEndsBeforeItsFlags) {
  Device cpu;
  Call call(small_case(), cpu);
  call.context.struct_size = offsetof(trueattn_context, flags);
  call.context.flags = ~uint64_t{0};
  ASSERT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
  EXPECT_EQ(call.results().at("out").storage, run(small_case()).at("out").storage);
}

TEST(Structs, WorkspaceIsLinearInTheLength) {
  const auto backward_bytes = [](int64_t length) {
    Device cpu(2);
    const Case problem = plain_case(kF32, {}).with("bias", Array(kF32, {1}));
    Call call(problem, cpu);
    const std::map<std::string, int> token_axis = {
        {"lse", 2}, {"d_lse", 2}, {"row_stats", 2}, {"bias", 0}, {"d_bias", 0}};
    std::list<Shape> shapes;
    for (const char* name : {"q", "k", "v", "bias", "out", "lse", "row_stats", "d_out", "d_lse",
                             "d_q", "d_k", "d_v", "d_bias"}) {
      trueattn_tensor& tensor = call.tensor(name);
      Shape& shape = shapes.emplace_back(tensor.shape, tensor.shape + tensor.ndim);
      shape[token_axis.contains(name) ? token_axis.at(name) : 1] = length;
      tensor = {nullptr, tensor.device, tensor.ndim, tensor.dtype, shape.data(), nullptr, 0};
    }
    size_t bytes = 0;
    EXPECT_EQ(trueattn_attention_backward_workspace(&call.inputs, &call.outputs, &call.gradients,
                                                    &call.context, &bytes),
              TRUEATTN_OK);
    return bytes;
  };
  EXPECT_LT(backward_bytes(1 << 15), size_t{16} << 20);
  EXPECT_LE(backward_bytes(1 << 25), 1024 * backward_bytes(1 << 15));
}

}  // namespace
}  // namespace trueattn::testing
