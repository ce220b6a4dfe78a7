#include <gtest/gtest.h>

#include <cmath>
#include <random>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

constexpr DType kBf16 = DType::kBFloat16;
constexpr double kInf = INFINITY;

LayerCase random_pool(uint64_t seed, DType type) {
  std::mt19937_64 bits(seed);
  const auto below = [&](int64_t bound) { return static_cast<int64_t>(bits() % bound); };
  trueattn_pool_arguments a{.kind = 1 + below(2), .flags = bits() % 4, .rank = 1 + below(3)};
  Shape shape{1 + below(2), 1 + below(a.rank == 3 ? 9 : 40)};
  for (int axis = 0; axis < a.rank; ++axis) {
    a.window[axis] = 1 + below(4);
    a.stride[axis] = below(4);
    a.dilation[axis] = below(3);
    a.padding_before[axis] = below(3);
    a.padding_after[axis] = below(3);
    const int64_t extent = (a.window[axis] - 1) * std::max<int64_t>(a.dilation[axis], 1) + 1;
    shape.push_back(extent + below(axis + 1 == a.rank ? 24 : 4));
  }
  if (a.kind == TRUEATTN_POOL_MEAN && below(4) == 0) a.divisor = -3;
  const auto layout = static_cast<Layout>(below(6));
  LayerCase layer = pool_case({type, shape, layout, below(4) == 0 ? Layout::kDense : layout}, a);
  if (a.kind == TRUEATTN_POOL_MEAN) return layer;
  // Few distinct values make many ties.
  layer.arrays["x"].fill([&](const Shape& /*index*/) { return static_cast<double>(below(5) - 2); });
  if (below(2) == 0)
    layer.arrays["indices"] = Array(DType::kInt64, layer.arrays["y"].shape, layout);
  layer.withheld_from_backward = {below(2) == 0 ? "x" : "indices"};
  return layer;
}

LayerCase line_pool(int64_t kind, int64_t window, const std::vector<double>& x) {
  LayerCase layer =
      pool_case({kBf16, {std::ssize(x)}}, {.kind = kind, .rank = 1, .window = {window}});
  layer.arrays["x"] = array_of(kBf16, {std::ssize(x)}, x);
  return layer;
}

TEST(Pool, MatchesTheReferenceOnRandomGeometries) {
  for (uint64_t seed = 0; seed < 160; ++seed) {
    SCOPED_TRACE(seed);
    check(random_pool(seed, kAllTypes[seed % 4]));
  }
}

TEST(Pool, TakesLongLinesLargeWindowsAndChannelsLast) {
  for (const int kind : {TRUEATTN_POOL_MAX, TRUEATTN_POOL_MEAN}) {
    check(
        pool_case({kBf16, {9, 1500}},
                  {.kind = kind, .rank = 1, .window = {5}, .stride = {2}, .padding_before = {2}}));
    check(pool_case({kBf16, {2, 5000}},
                    {.kind = kind, .rank = 1, .window = {1200}, .stride = {700}, .dilation = {3}}));
    check(pool_case({kBf16, {1, 900}}, {.kind = kind, .rank = 1, .window = {300}, .stride = {1}}));
    check(pool_case({kBf16, {2, 72, 20, 20}, Layout::kInnermost}, {.kind = kind,
                                                                   .rank = 2,
                                                                   .window = {3, 3},
                                                                   .stride = {2, 2},
                                                                   .padding_before = {1, 1},
                                                                   .padding_after = {1, 1}}));
    check(pool_case({kBf16, {0, 4}}, {.kind = kind, .rank = 1, .window = {2}}));
    check(
        pool_case({kBf16, {3, 0}}, {.kind = kind, .rank = 1, .window = {2}, .padding_after = {2}}));
  }
}

TEST(Pool, CreditsTheLargerOfTwoCloseValues) {
  check(line_pool(TRUEATTN_POOL_MAX, 2, {1, 1.0625}), [](const Arrays& results) {
    EXPECT_EQ(results.at("d_x").values(), (std::vector<double>{0, results.at("d_y").get({0})}));
  });
}

TEST(Pool, TakesTheFirstOfEqualsAndTheFirstNan) {
  check(line_pool(TRUEATTN_POOL_MAX, 3, {1, 2, 2, -kInf, -kInf, -kInf, 5, NAN, NAN, NAN, kInf, 0}),
        [](const Arrays& results) {
          EXPECT_EQ(results.at("indices").values(), (std::vector<double>{1, 3, 7, 9}));
        });
}

TEST(Pool, AMeanOfTheLargestOrSmallestNumbersIsThatNumber) {
  for (const double value : {0x1.fep127, 0x1p-133}) {
    check(line_pool(TRUEATTN_POOL_MEAN, 5, std::vector(5, value)),
          [&](const Arrays& results) { EXPECT_EQ(results.at("y").get({0}), value); });
  }
}

TEST(Pool, RoundingUpAddsNoWindowThatStartsPastTheInput) {
  const auto size = [](int64_t input, int64_t window, int64_t stride, int64_t padding) {
    const trueattn_pool_arguments a{.struct_size = sizeof(a),
                                    .flags = TRUEATTN_POOL_CEIL,
                                    .rank = 1,
                                    .window = {window},
                                    .stride = {stride},
                                    .padding_before = {padding},
                                    .padding_after = {padding}};
    int64_t output = -1;
    trueattn_pool_sizes(&a, &input, &output);
    return output;
  };
  EXPECT_EQ(size(5, 2, 2, 0), 3);
  EXPECT_EQ(size(4, 2, 2, 0), 2);
  EXPECT_EQ(size(5, 2, 2, 1), 3);
  EXPECT_EQ(size(2, 3, 2, 0), 1);
  EXPECT_EQ(size(1, 3, 2, 0), -1);
}

}  // namespace
}  // namespace trueattn::testing
