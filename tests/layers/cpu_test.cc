// Runs the layers' tests on every instruction set of this CPU, and tests the validator.
#include <gmock/gmock.h>

#include <cmath>

#include "support/layer_reference.h"

namespace trueattn::testing {

void for_each_machine(const std::function<void(const Runner&, const Runner&)>& visit) {
  const auto with_threads = [](int threads) -> Runner {
    return [threads](const LayerCase& layer) {
      Device device(threads);
      return run(layer, device);
    };
  };
  for (int i = 0; const char* name = trueattn_cpu_instruction_set(i); ++i) {
    SCOPED_TRACE(name);
    ASSERT_EQ(trueattn_select_cpu_instruction_set(name), TRUEATTN_OK);
    visit(with_threads(1), with_threads(3));
  }
  trueattn_select_cpu_instruction_set(nullptr);
}

std::vector<DType> main_types() { return {kAllTypes.begin(), kAllTypes.end()}; }

namespace {

const Form kForm{DType::kFloat32, {3, 5}};

void expect_error(const LayerCase& layer, const char* message) {
  Device device;
  EXPECT_THAT([&] { run(layer, device); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr(message)));
}

template <class Arguments, class Field>
LayerCase with(LayerCase layer, Field Arguments::*field, std::type_identity_t<Field> value) {
  layer.as<Arguments>().*field = value;
  return layer;
}

LayerCase with(LayerCase layer, const char* name, const Array& array) {
  layer.arrays[name] = array;
  return layer;
}

LayerCase without(LayerCase layer, const char* name) {
  layer.arrays.erase(name);
  return layer;
}

TEST(BadInput, Softmax) {
  using A = trueattn_softmax_arguments;
  const LayerCase good = softmax_case(kForm, 2, 0);
  expect_error(with(good, &A::axes, 4), "axes is 4; expected a mask of the 2 axes of x");
  expect_error(with(good, &A::flags, 4), "flags is 4");
  expect_error(without(good, "x"), "x is missing");
  expect_error(without(good, "d_y"), "d_y is missing");
  expect_error(with(good, "x", {DType::kInt32, {3, 5}}), "x has type int32");
  expect_error(with(good, "y", {DType::kFloat16, {3, 5}}), "y has type float16; expected float32");
  expect_error(with(good, "d_x", {DType::kFloat32, {5, 3}}),
               "d_x has shape (5, 3); expected (3, 5)");
  expect_error(softmax_case({DType::kFloat32, Shape(16, 1)}, 1, 0), "x has 16 axes");
  Array overlapping(DType::kFloat32, {3, 5});
  overlapping.strides[0] = 0;
  expect_error(with(good, "y", overlapping), "do not overlap");
}

TEST(BadInput, CrossEntropy) {
  using A = trueattn_cross_entropy_arguments;
  const LayerCase good = cross_entropy_case(kForm, 2, DType::kInt64, TRUEATTN_REDUCE_MEAN);
  const LayerCase dense = cross_entropy_case(kForm, 2, DType::kFloat32, TRUEATTN_REDUCE_MEAN);
  for (const double index : {5.0, -1.0, -0x1p63}) {
    expect_error(with(good, "indices", array_of(DType::kInt64, {3}, {0, index, 1})),
                 "expected a class from 0 to 4");
  }
  expect_error(
      with(with(good, "indices", array_of(DType::kInt32, {3}, {1, 0, 5})), &A::first_index, 1),
      "indices holds 0; expected a class from 1 to 5");
  expect_error(with(good, &A::label_smoothing, NAN), "label_smoothing is nan");
  expect_error(with(good, &A::reduction, 3), "reduction is 3");
  expect_error(with(good, &A::first_index, 2), "first_index is 2");
  expect_error(with(good, &A::axes, 3), "expected it to select one axis");
  expect_error(with(dense, &A::flags, TRUEATTN_HAS_IGNORE_INDEX), "none with dense targets");
  expect_error(without(good, "indices"), "indices and targets are both NULL");
  expect_error(with(good, "targets", dense.arrays.at("targets")), "both given");
  expect_error(with(good, "d_targets", dense.arrays.at("targets")), "d_targets is given");
  expect_error(with(good, "class_weights", {DType::kFloat32, {3}}), "class_weights has shape (3)");
  expect_error(without(good, "row_stats"), "row_stats is missing");
  expect_error(with(dense, "logits", {DType::kFloat32, {3, 0}}), "at least one class");
}

TEST(BadInput, Activation) {
  using A = trueattn_activation_arguments;
  const LayerCase good = activation_case(kForm, TRUEATTN_ELU);
  expect_error(with(good, &A::kind, 0), "kind is 0");
  expect_error(with(good, &A::kind, 8), "kind is 8");
  expect_error(with(good, &A::alpha, INFINITY), "alpha is inf");
}

TEST(BadInput, Pool) {
  using A = trueattn_pool_arguments;
  const LayerCase good = pool_case(kForm, {.kind = TRUEATTN_POOL_MAX, .rank = 1, .window = {2}});
  const auto with_first = [&](auto field, int64_t value) {
    LayerCase layer = good;
    (layer.as<A>().*field)[0] = value;
    return layer;
  };
  expect_error(with(good, &A::rank, 4), "rank is 4");
  expect_error(with(good, &A::rank, 3), "expected at least 3 axes");
  expect_error(with(good, &A::kind, 3), "kind is 3");
  expect_error(with(good, &A::kind, TRUEATTN_POOL_MEAN), "a mean has none");
  expect_error(with(good, &A::divisor, 2), "divisor is 2");
  expect_error(with_first(&A::window, 0), "window[0] is 0");
  expect_error(with_first(&A::window, 6), "window[0] spans 6 elements; expected at most 5");
  expect_error(with_first(&A::stride, -1), "stride[0] is -1");
  expect_error(with_first(&A::stride, 1), "y has shape (3, 2); expected (3, 4)");
  expect_error(with_first(&A::dilation, INT64_MAX), "dilation[0] is 9223372036854775807");
  expect_error(with_first(&A::padding_after, -1), "padding_after[0] is -1");
}

TEST(BadInput, Norm) {
  using A = trueattn_norm_arguments;
  const LayerCase good = norm_case(kForm, 1, TRUEATTN_NORM_BATCH, DType::kFloat32);
  expect_error(with(good, &A::kind, 0), "kind is 0");
  expect_error(with(good, &A::kind, TRUEATTN_NORM_RMS), "expected TRUEATTN_NORM_BATCH");
  expect_error(with(good, &A::epsilon, -1), "epsilon is -1");
  expect_error(with(good, &A::momentum, 2), "momentum is 2");
  expect_error(without(good, "running_variance"), "running_variance is missing");
  expect_error(with(good, "weight", {DType::kFloat32, {3}}), "weight has shape (3); expected (5)");
  expect_error(norm_case({DType::kFloat32, {1, 5}}, 1, TRUEATTN_NORM_BATCH, DType::kFloat32),
               "more than one value for each channel");
}

TEST(BadInput, Linear) {
  const LayerCase good = linear_case(kForm, 4);
  expect_error(with(good, "x", {DType::kFloat32, {}}),
               "x has shape (); expected at least one axis");
  expect_error(without(good, "weight"), "weight is missing");
  expect_error(with(good, "weight", {DType::kFloat32, {5, 4}}),
               "weight has shape (5, 4); expected (N, 5), since x has shape (3, 5)");
  expect_error(with(good, "weight", {DType::kFloat32, {5}}), "weight has shape (5)");
  expect_error(with(good, "weight", {DType::kFloat16, {4, 5}}), "weight has type float16");
  expect_error(with(good, "bias", {DType::kFloat32, {}}), "bias has shape (); expected (4)");
  expect_error(with(good, "bias", {DType::kFloat32, {1, 4}}), "(1, 4); expected (3, 4)");
  expect_error(with(good, "y", {DType::kFloat32, {3, 5}}), "y has shape (3, 5); expected (3, 4)");
  expect_error(with(good, "d_weight", {DType::kFloat32, {5, 4}}), "d_weight has shape (5, 4)");
}

// Large enough for several threads, and for several blocks along every axis.
TEST(Linear, IsSplitAmongThreads) {
  check(linear_case({DType::kFloat32, {270, 9}}, 790));
  check(linear_case({DType::kBFloat16, {2, 790}}, 130));
}

TEST(BadInput, PassPointersAndWorkspace) {
  Array x = random_array(DType::kFloat32, {300000}, 1);
  Array y = x;
  const trueattn_tensor x_view = x.view(x.storage.data());
  const trueattn_tensor y_view = y.view(y.storage.data());
  const trueattn_softmax_arguments a{
      .struct_size = sizeof(a), .x = &x_view, .y = &y_view, .axes = 1};
  const auto expect_invalid = [](trueattn_status status, const char* message) {
    EXPECT_EQ(status, TRUEATTN_INVALID_VALUE);
    EXPECT_THAT(trueattn_last_error(), ::testing::HasSubstr(message));
  };
  expect_invalid(trueattn_softmax(nullptr, TRUEATTN_FORWARD, nullptr), "arguments is NULL");
  expect_invalid(trueattn_softmax_workspace(&a, TRUEATTN_FORWARD, nullptr, nullptr),
                 "bytes is NULL");
  expect_invalid(trueattn_softmax(&a, TRUEATTN_FORWARD, nullptr), "workspace has 0 bytes");
  EXPECT_EQ(x.storage, y.storage);
}

TEST(Activation, WorksInPlace) {
  const LayerCase layer = activation_case({DType::kBFloat16, {5003}}, TRUEATTN_SILU);
  Device device;
  const Arrays apart = run(layer, device);
  Array x = layer.arrays.at("x");
  const trueattn_tensor view = x.view(x.storage.data());
  const trueattn_activation_arguments a{
      .struct_size = sizeof(a), .x = &view, .y = &view, .kind = TRUEATTN_SILU};
  ASSERT_EQ(trueattn_activation(&a, TRUEATTN_FORWARD, nullptr), TRUEATTN_OK);
  EXPECT_EQ(x.storage, apart.at("y").storage);
}

}  // namespace
}  // namespace trueattn::testing
