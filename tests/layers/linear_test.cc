// The linear layer, on whichever machines the program has.
#include <gtest/gtest.h>

#include <cmath>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

struct Product {
  Form form;
  int64_t outputs;
  Layout weight_layout = Layout::kDense;
};

// Between them: few and many rows; whole and ragged vectors; one and several blocks of each axis;
// factors that are read in place, transposed and gathered.
std::vector<Product> products(DType type) {
  return {{{type, {32}}, 48},
          {{type, {3, 800}}, 19},
          {{type, {4, 37}}, 80, Layout::kTransposed},
          {{type, {2, 16}}, 1100, Layout::kTransposed},
          {{type, {13, 1}}, 800},
          {{type, {70, 48}}, 144},
          {{type, {270, 16}, Layout::kTransposed}, 1},
          {{type, {35, 21}, Layout::kUnaligned}, 17, Layout::kUnaligned},
          {{type, {5, 9}, Layout::kReversed}, 7, Layout::kReversed},
          {{type, {2, 32, 16}, Layout::kSwapped, Layout::kDense}, 32},
          {{type, {32, 2, 16}, Layout::kDense, Layout::kSwapped}, 32},
          {{type, {3, 4, 10}, Layout::kTransposed}, 6}};
}

TEST(Linear, MatchesTheReference) {
  for (const DType type : main_types()) {
    for (const auto& [form, outputs, weight_layout] : products(type)) {
      check(linear_case(form, outputs, weight_layout));
    }
  }
}

TEST(Linear, TakesEveryType) {
  for (const DType type : kAllTypes) {
    for (const int64_t rows : {2, 40}) check(forward_only(linear_case({type, {rows, 70}}, 24)));
  }
}

TEST(Linear, TakesNoBiasOrOneForEachElement) {
  LayerCase layer = linear_case({DType::kBFloat16, {3, 15, 8}}, 24);
  layer.arrays["bias"] = random_array(DType::kBFloat16, {3, 15, 24}, 4, Layout::kSwapped);
  layer.arrays["d_bias"] = Array(DType::kBFloat16, {3, 15, 24}, Layout::kTransposed);
  check(layer);
  layer.arrays.erase("bias");
  layer.arrays.erase("d_bias");
  check(layer);
}

TEST(Linear, TakesEmptyAxes) {
  for (const int64_t rows : {2, 40}) {
    check(linear_case({DType::kBFloat16, {rows, 0}}, 5));
    check(linear_case({DType::kBFloat16, {rows, 5}}, 0));
  }
  check(linear_case({DType::kBFloat16, {2, 0, 5}}, 30));
}

TEST(Linear, KeepsInfinitiesAndNanToTheirRowsAndColumns) {
  for (const int64_t rows : {3, 40}) {
    LayerCase layer = linear_case({DType::kBFloat16, {rows, 21}}, 11);
    layer.arrays.at("x").set({0, 20}, INFINITY);
    layer.arrays.at("x").set({2, 0}, NAN);
    layer.arrays.at("weight").set({10, 20}, -INFINITY);
    check(layer);
  }
}

TEST(Linear, StridesChangeNoBit) {
  for (const DType type : main_types()) {
    for (const int64_t rows : {3, 33}) {
      for_each_machine([&](const Runner& run, const Runner& /*again*/) {
        const auto y_with = [&](Layout layout) {
          return run(forward_only(
                         linear_case({type, {rows, 176}, layout, Layout::kDense}, 16, layout)))
              .at("y")
              .storage;
        };
        EXPECT_TRUE(y_with(Layout::kTransposed) == y_with(Layout::kDense)) << rows << " rows";
      });
    }
  }
}

}  // namespace
}  // namespace trueattn::testing
