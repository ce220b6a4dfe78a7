// A row's result has the same bits among any number of others, at any position and any address.
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>

#include "support/layer_reference.h"

namespace trueattn::testing {
namespace {

// The call on views of some rows, along the first axis.
LayerCase rows_of(LayerCase layer, int64_t first, int64_t count) {
  for (auto& [name, array] : layer.arrays) {
    if (name.ends_with("weight") || name.ends_with("weights") || name.ends_with("bias")) continue;
    array.start += first * array.strides[0];
    array.shape[0] = count;
  }
  return layer;
}

void expect_same_rows(const Array& some, const Array& all, int64_t first) {
  const size_t bytes = size_of(all.type);
  int differing = 0;
  for_each_index(some.shape, [&](const Shape& index) {
    Shape among_all = index;
    among_all[0] += first;
    differing +=
        static_cast<int>(std::memcmp(&some.storage[some.place(index) * bytes],
                                     &all.storage[all.place(among_all) * bytes], bytes) != 0);
  });
  EXPECT_EQ(differing, 0) << "in " << some.shape[0] << " rows from row " << first;
}

void expect_row_invariance(const LayerCase& whole, const char* result) {
  const LayerCase layer = forward_only(whole);
  SCOPED_TRACE(describe(layer));
  const int64_t rows = layer.arrays.at(result).shape[0];
  for_each_machine([&](const Runner& first_way, const Runner& second_way) {
    const Array all = second_way(layer).at(result);
    for (const int64_t count : {1, 2, 7}) {
      const int64_t first = rows - count - count % 2;
      expect_same_rows(first_way(rows_of(layer, first, count)).at(result), all, first);
    }
  });
}

// Short and long rows, contiguous and not. With 16 rows, vectors across them are whole.
std::vector<Form> row_forms(DType type) {
  return {{type, {16, 10}},
          {type, {9, 136}, Layout::kUnaligned},
          {type, {8, 4200}},
          {type, {16, 1100}, Layout::kTransposed}};
}

TEST(RowInvariance, Linear) {
  for (const DType type : main_types()) {
    expect_row_invariance(linear_case({type, {34, 800}}, 20), "y");
    expect_row_invariance(linear_case({type, {34, 77}}, 70, Layout::kTransposed), "y");
  }
}

TEST(RowInvariance, SoftmaxAndNormalisation) {
  for (const Form& form : row_forms(DType::kFloat64)) {
    expect_row_invariance(softmax_case(form, 2, 0), "y");
    expect_row_invariance(norm_case(form, 2, TRUEATTN_NORM_RMS, form.type), "y");
  }
  // Rounding hides most changes of order from y, and none from the statistics.
  for (const Form& form : row_forms(DType::kBFloat16)) {
    expect_row_invariance(softmax_case(form, 2, TRUEATTN_SOFTMAX_LOG), "y");
    expect_row_invariance(norm_case(form, 2, TRUEATTN_NORM_LAYER, form.type), "row_stats");
  }
}

TEST(RowInvariance, CrossEntropy) {
  for (const Form& form : row_forms(DType::kFloat64)) {
    LayerCase layer = cross_entropy_case(form, 2, DType::kInt64, TRUEATTN_REDUCE_NONE);
    // Only the first row, which is left out, has this class.
    Array& weights = layer.arrays["class_weights"] = random_array(form.type, {form.shape[1]}, 5);
    weights.set({0}, INFINITY);
    layer.arrays.at("indices").fill([&](const Shape& row) {
      return static_cast<double>(row[0] == 0 ? 0 : form.shape[1] - 1 - row[0] % 8);
    });
    expect_row_invariance(layer, "loss");
  }
}

TEST(RowInvariance, Activations) {
  for (const DType type : main_types()) {
    expect_row_invariance(activation_case({type, {64, 5}}, TRUEATTN_SILU), "y");
    expect_row_invariance(activation_case({type, {32, 3}, Layout::kTransposed}, TRUEATTN_GELU),
                          "y");
  }
}

}  // namespace
}  // namespace trueattn::testing
