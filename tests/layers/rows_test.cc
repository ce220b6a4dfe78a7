// Softmax, cross-entropy and normalisation, on whichever machines the program has.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

constexpr double kInf = INFINITY;
constexpr DType kBf16 = DType::kBFloat16;

struct Rows {
  Form form;
  uint64_t axes;
};

// Between them these take every path: short, resident, streamed and split rows; along and across;
// packed and strided; one axis and many.
std::vector<Rows> geometries(DType type) {
  return {{{type, {37, 10}}, 2},
          {{type, {5, 288}}, 2},
          {{type, {3, 1001}, Layout::kUnaligned}, 2},
          {{type, {2, 9000}}, 2},
          {{type, {2, 9056}}, 2},
          {{type, {2100, 48}}, 1},
          {{type, {3, 2, 1568}}, 0b101},
          {{type, {4, 2, 1600}}, 0b101},
          {{type, {140000}}, 1},
          {{type, {50, 43}}, 1},
          {{type, {1100, 19}}, 1},
          {{type, {70, 300}}, 1},
          {{type, {2, 70, 11}, Layout::kReversed, Layout::kDense}, 2},
          {{type, {21, 130}, Layout::kTransposed, Layout::kDense}, 2},
          {{type, {21, 130}, Layout::kDense, Layout::kTransposed}, 2},
          {{type, {6, 3, 7, 7}}, 0b1101},
          {{type, {3, 5, 4, 8}}, 0b1101},
          {{type, {4, 9, 5, 6}, Layout::kInnermost}, 0b1101},
          {{type, {2, 3, 2, 3, 2, 3}, Layout::kSwapped, Layout::kReversed}, 0b101010}};
}

// All geometries in the main types, and a packed and a strided one in the others.
void for_each_geometry(const std::function<void(const Rows&, int)>& visit) {
  int count = 0;
  for (const DType type : kAllTypes) {
    const std::vector<Rows> all = geometries(type);
    const bool is_main = std::ranges::count(main_types(), type) > 0;
    for (const Rows& rows : is_main ? all : std::vector{all[1], all[2]}) visit(rows, count++);
  }
}

LayerCase with_input(LayerCase layer, const char* name, const std::vector<double>& values) {
  Array& array = layer.arrays.at(name);
  array = array_of(array.type, array.shape, values);
  return layer;
}

// One unit in the last place, with no allowance for the sums.
void expect_within_one_unit(const LayerCase& layer, const char* name) {
  const Expected expected = reference(layer);
  check(layer, expected, [&](const Arrays& results) {
    const std::vector<double> values = results.at(name).values();
    for (size_t i = 0; i < values.size(); ++i) {
      const double exact = expected.at(name)[i].value;
      ASSERT_LE(std::abs(values[i] - exact), unit_in_last_place(results.at(name).type, exact)) << i;
    }
  });
}

TEST(Softmax, MatchesTheReference) {
  for_each_geometry([](const Rows& rows, int /*count*/) {
    for (const int flags : {0, int{TRUEATTN_SOFTMAX_LOG}})
      check(softmax_case(rows.form, rows.axes, flags));
  });
}

TEST(Softmax, IsWithinOneUnitForSixteenBitsFromTheSubnormalsToADominantLogit) {
  for (const DType type : {kBf16, DType::kFloat16}) {
    for (const double spread : {0.01, 3.0, 30.0, 300.0}) {
      for (const int flags : {0, int{TRUEATTN_SOFTMAX_LOG}}) {
        LayerCase layer = softmax_case({type, {8, 1024}}, 2, flags);
        layer.arrays["x"] = random_array(type, {8, 1024}, 7, Layout::kDense, 0, spread);
        expect_within_one_unit(layer, "y");
      }
    }
  }
}

TEST(Softmax, TakesAnyNumberOfShortRows) {
  for (const int flags : {0, int{TRUEATTN_SOFTMAX_LOG}}) {
    for (const Shape& shape : {Shape{1, 64}, Shape{7, 96}, Shape{258, 128}})
      check(softmax_case({kBf16, shape}, 2, flags));
  }
}

TEST(Softmax, Of1024EqualValuesSumsToOne) {
  check(with_input(softmax_case({kBf16, {1024}}, 1, 0), "x", std::vector<double>(1024, 3)),
        [](const Arrays& results) {
          const std::vector<double> y = results.at("y").values();
          EXPECT_EQ(std::accumulate(y.begin(), y.end(), 0.0), 1);
        });
}

TEST(Softmax, HandlesInfinitiesAndNan) {
  for (const DType type : main_types()) {
    for (const int flags : {0, 1, 2, 3}) {
      check(with_input(softmax_case({type, {5, 3}}, 2, flags), "x",
                       {-kInf, 1, 2, -kInf, -kInf, -kInf, kInf, 0, kInf, 1, NAN, 2, 0, 1, 2}));
    }
  }
}

TEST(Softmax, SkipsWholeChunksOfMinusInfinity) {
  LayerCase layer = softmax_case({kBf16, {20000}}, 1, 0);
  for (int64_t i = 0; i < 20000; ++i) {
    if (i < 9000 || i > 9100) layer.arrays["x"].set({i}, -kInf);
  }
  check(layer);
}

TEST(Softmax, GoesBackwardFromItsOutputAlone) {
  for (const int flags : {0, int{TRUEATTN_SOFTMAX_LOG}}) {
    for (const Shape& shape : {Shape{4, 70}, Shape{1, 9000}}) {
      LayerCase layer = softmax_case({DType::kFloat32, shape}, 2, flags);
      layer.withheld_from_backward = {"x"};
      check(layer);
    }
  }
}

TEST(Softmax, TakesEmptyTensorsScalarsAndNoAxes) {
  for (const Shape& shape : {Shape{0, 4}, Shape{4, 0}}) check(softmax_case({kBf16, shape}, 2, 0));
  for (const Shape& shape : {Shape{}, Shape{3, 9}}) check(softmax_case({kBf16, shape}, 0, 0));
}

TEST(CrossEntropy, MatchesTheReferenceWithIndices) {
  for_each_geometry([](const Rows& rows, int count) {
    if (std::popcount(rows.axes) != 1) return;
    LayerCase layer = cross_entropy_case(rows.form, rows.axes,
                                         count % 2 == 0 ? DType::kInt64 : DType::kInt32, count % 3);
    check(layer);
    auto& options = layer.as<trueattn_cross_entropy_arguments>();
    Array& indices = layer.arrays.at("indices");
    options.first_index = 1;
    options.ignore_index = -7;
    options.flags = TRUEATTN_HAS_IGNORE_INDEX;
    options.label_smoothing = count % 4 < 2 ? 0.125 : 0;
    int place = 0;
    indices.fill([&](const Shape& at) { return ++place % 3 == 2 ? -7 : indices.get(at) + 1; });
    layer.arrays["class_weights"] = random_array(
        kAllTypes[count % 4], select_axes(rows.form.shape, rows.axes), 8, Layout::kDense, 1, 0.25);
    check(layer);
  });
}

TEST(CrossEntropy, MatchesTheReferenceWithDenseTargets) {
  for_each_geometry([](const Rows& rows, int count) {
    const std::array types{rows.form.type, DType::kFloat32, DType::kBool, DType::kFloat64};
    LayerCase layer = cross_entropy_case(rows.form, rows.axes, types[count % 4], count % 3);
    if (count % 5 < 2) {
      layer.as<trueattn_cross_entropy_arguments>().label_smoothing = 0.25;
      layer.arrays["class_weights"] = random_array(
          rows.form.type, select_axes(rows.form.shape, rows.axes), 8, Layout::kDense, 1, 0.25);
    }
    check(layer);
  });
}

// The call that the Julia package makes for Flux.logitcrossentropy(x, y) on two BFloat16 vectors.
TEST(CrossEntropy, ReplaysFluxLogitCrossEntropyToOneRounding) {
  for (uint64_t seed = 0; seed < 16; ++seed) {
    LayerCase layer = cross_entropy_case({kBf16, {32}}, 1, kBf16, TRUEATTN_REDUCE_MEAN);
    layer.arrays["logits"] = random_array(kBf16, {32}, 2 * seed);
    layer.arrays["targets"] = random_array(kBf16, {32}, 2 * seed + 1);
    layer.arrays["d_loss"] = array_of(kBf16, {}, {1});
    const Expected expected = reference(layer);
    check(layer, expected, [&](const Arrays& results) {
      for (const auto& [name, exact] : expected) {
        const std::vector<double> values = results.at(name).values();
        for (size_t i = 0; i < values.size(); ++i) {
          // The hundredth is for a value so near a tie that float32 falls on its other side.
          EXPECT_NEAR(values[i], exact[i].value, 0.51 * unit_in_last_place(kBf16, exact[i].value))
              << name << "[" << i << "], seed " << seed;
        }
      }
    });
  }
}

TEST(CrossEntropy, MinusInfinityOffTheTargetIsHarmless) {
  const std::vector<double> logits{-kInf, 1, 2, 3, -kInf, -kInf};
  const auto expect_finite = [](const Arrays& results) {
    EXPECT_TRUE(std::isfinite(results.at("loss").get({})));
  };
  const auto two_rows = [&](DType targets) {
    return with_input(cross_entropy_case({kBf16, {2, 3}}, 2, targets, TRUEATTN_REDUCE_MEAN),
                      "logits", logits);
  };
  check(with_input(two_rows(DType::kInt64), "indices", {2, 0}), expect_finite);
  check(with_input(two_rows(kBf16), "targets", {0, -0.5, 2, 1, 0, 0}), expect_finite);
}

TEST(CrossEntropy, KeepsTheTinyLossAndGradientOfAConfidentRow) {
  const LayerCase layer = with_input(
      with_input(cross_entropy_case({kBf16, {1, 3}}, 2, DType::kInt64, TRUEATTN_REDUCE_SUM),
                 "logits", {0, 40, 1}),
      "indices", {1});
  Expected expected = reference(layer);
  expected["loss"][0].scale *= 40;
  check(layer, expected, [](const Arrays& results) {
    EXPECT_GT(results.at("loss").get({}), 0);
    EXPECT_LT(results.at("d_logits").get({0, 1}) * results.at("d_loss").get({}), 0);
  });
}

TEST(CrossEntropy, IgnoredRowsMayHoldNanAndMayBeAll) {
  for (const double second : {2, -100}) {
    LayerCase layer = cross_entropy_case({kBf16, {2, 3}}, 2, DType::kInt64, TRUEATTN_REDUCE_MEAN);
    layer =
        with_input(with_input(layer, "logits", {NAN, kInf, 0, 1, 2, 3}), "indices", {-100, second});
    layer.as<trueattn_cross_entropy_arguments>().flags = TRUEATTN_HAS_IGNORE_INDEX;
    layer.as<trueattn_cross_entropy_arguments>().ignore_index = -100;
    check(layer);
  }
}

TEST(CrossEntropy, TakesNoRowsAndVeryMany) {
  for (const int64_t reduction : {0, 1, 2})
    check(cross_entropy_case({kBf16, {0, 5}}, 2, DType::kInt32, reduction));
  LayerCase layer =
      cross_entropy_case({kBf16, {140000, 2}}, 2, DType::kInt32, TRUEATTN_REDUCE_MEAN);
  layer.arrays["loss"] = Array(DType::kFloat32, {});
  check(layer);
}

TEST(Norm, MatchesTheReference) {
  for_each_geometry([](const Rows& rows, int count) {
    for (const int kind : {TRUEATTN_NORM_LAYER, TRUEATTN_NORM_RMS, TRUEATTN_NORM_BATCH}) {
      const DType parameters = (count + kind) % 2 == 0 ? rows.form.type : kAllTypes[count / 2 % 4];
      check(norm_case(rows.form, rows.axes, kind, parameters));
    }
  });
}

TEST(Norm, UsesRunningStatistics) {
  for (const Rows& rows : geometries(kBf16)) {
    LayerCase layer = norm_case(rows.form, rows.axes, TRUEATTN_NORM_BATCH, DType::kFloat32);
    layer.as<trueattn_norm_arguments>().flags = TRUEATTN_NORM_USE_RUNNING;
    check(layer);
  }
}

TEST(Norm, ComputesAnyOneGradientWithOrWithoutParameters) {
  for (const int kind : {TRUEATTN_NORM_LAYER, TRUEATTN_NORM_BATCH}) {
    for (const std::string kept : {"d_x", "d_weight", "d_bias"}) {
      for (const char* absent : {"weight", "bias"}) {
        LayerCase layer = norm_case({kBf16, {70, 90}}, 2, kind, kBf16);
        std::erase_if(layer.arrays, [&](const auto& entry) {
          const std::string& name = entry.first;
          return name == absent || (name.starts_with("d_") && name != "d_y" && name != kept);
        });
        check(layer);
      }
    }
  }
}

TEST(Norm, IsStableWhenTheMeanIsFarLargerThanTheSpread) {
  for (const Rows& rows : geometries(DType::kFloat32)) {
    for (const int kind : {TRUEATTN_NORM_LAYER, TRUEATTN_NORM_BATCH}) {
      LayerCase layer = norm_case(rows.form, rows.axes, kind, DType::kFloat32);
      layer.arrays["x"] =
          random_array(DType::kFloat32, rows.form.shape, 9, rows.form.layout, 1e6, 1);
      check(layer);
    }
  }
}

TEST(Norm, AConstantRowGivesTheBias) {
  check(with_input(norm_case({DType::kFloat32, {1, 77}}, 2, TRUEATTN_NORM_LAYER, DType::kFloat32),
                   "x", std::vector<double>(77, 1234567.1)),
        [](const Arrays& results) {
          EXPECT_EQ(results.at("y").values(), results.at("bias").values());
        });
}

TEST(Norm, SquaresThatOverflowGiveNanAndNotZero) {
  for (const int kind : {TRUEATTN_NORM_LAYER, TRUEATTN_NORM_RMS}) {
    const LayerCase layer = with_input(norm_case({kBf16, {2}}, 1, kind, kBf16), "x", {1e30, -1e30});
    for_each_machine([&](const Runner& run, const Runner& /*again*/) {
      EXPECT_TRUE(std::isnan(run(layer).at("y").get({0})));
    });
  }
}

TEST(Norm, EmptyTensorsGiveZeroParameterGradients) {
  for (const int kind : {TRUEATTN_NORM_LAYER, TRUEATTN_NORM_BATCH}) {
    for (const uint64_t axes : {1, 2}) check(norm_case({kBf16, {0, 6}}, axes, kind, kBf16));
  }
}

}  // namespace
}  // namespace trueattn::testing
