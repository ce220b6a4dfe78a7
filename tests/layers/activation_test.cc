#include <gtest/gtest.h>

#include <cfloat>
#include <cmath>
#include <cstring>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

class Activation : public ::testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Kinds, Activation,
                         ::testing::Range<int>(TRUEATTN_RELU, TRUEATTN_GELU_TANH + 1));

LayerCase with_unit_gradient(DType type, int64_t count, int kind) {
  LayerCase layer = activation_case({type, {count}}, kind);
  layer.arrays["d_y"].fill([](const Shape& /*index*/) { return 1; });
  return layer;
}

TEST_P(Activation, IsFiniteAndWithinOneUnitForAll65536Inputs) {
  for (const DType type : {DType::kBFloat16, DType::kFloat16}) {
    LayerCase layer = with_unit_gradient(type, 65536, GetParam());
    for (size_t bits = 0; bits < 65536; ++bits)
      std::memcpy(&layer.arrays["x"].storage[2 * bits], &bits, 2);
    const std::vector<double> x = layer.arrays["x"].values();
    const Expected expected = reference(layer);
    check(layer, expected, [&](const Arrays& results) {
      for (const auto& [name, exact] : expected) {
        const std::vector<double> values = results.at(name).values();
        for (size_t i = 0; i < x.size(); ++i) {
          if (!std::isfinite(x[i])) continue;
          ASSERT_NEAR(values[i], exact[i].value, unit_in_last_place(type, exact[i].value))
              << name << " at " << x[i];
        }
      }
    });
  }
}

TEST_P(Activation, IsAccurateOverTheWholeRangeOfWideTypes) {
  for (const DType type : {DType::kFloat32, DType::kFloat64}) {
    const double largest = type == DType::kFloat32 ? FLT_MAX : DBL_MAX;
    std::vector<double> sizes{0, largest, INFINITY, NAN};
    for (int i = 1; i < 2000; ++i)
      sizes.insert(sizes.end(), {i * 0.0201, i * 0.379, std::pow(largest, i / 1000.0 - 1)});
    LayerCase layer = with_unit_gradient(type, 2 * std::ssize(sizes), GetParam());
    layer.arrays["x"].fill(
        [&](const Shape& at) { return sizes[at[0] / 2] * (at[0] % 2 == 0 ? 1 : -1); });
    check(layer);
  }
}

TEST_P(Activation, TakesAnyLayout) {
  for (const DType type : main_types()) {
    check(activation_case({type, {}}, GetParam()));
    check(activation_case({type, {3, 0}}, GetParam()));
    check(activation_case({type, {70001}}, GetParam()));
    check(activation_case({type, {3, 5, 67}, Layout::kUnaligned}, GetParam()));
    check(activation_case({type, {4, 9, 21}, Layout::kTransposed, Layout::kReversed}, GetParam()));
    LayerCase broadcast = activation_case({type, {100}}, GetParam());
    broadcast.arrays["d_y"] = array_of(type, {1}, {-2});
    broadcast.arrays["d_y"].shape = {100};
    broadcast.arrays["d_y"].strides = {0};
    check(broadcast);
  }
}

}  // namespace
}  // namespace trueattn::testing
