// Attention problems for tests: built by hand, or drawn from a seed.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <random>
#include <string>

#include "support/array.h"

namespace trueattn::testing {

// Keyed by the names of the C structs' fields.
using Arrays = std::map<std::string, Array>;

struct Case {
  // q, k, v, any optional inputs but the dropout words, d_out and perhaps d_lse.
  Arrays arrays;
  // The gradients to ask for (d_q, d_k and so on), with their shapes.
  std::map<std::string, Shape> gradients;
  Layout result_layout = Layout::kDense;

  // The arrays that move along each direction of the tangent passes. See tangents.h.
  std::vector<std::vector<std::string>> directions;

  // What a packed or paged problem is defined as. See sequences.h.
  std::shared_ptr<const Case> padded;

  // The tables that these read are among the arrays.
  std::vector<trueattn_expression> expressions;
  std::vector<double> constants;

  bool causal = false, row_invariant = false;
  std::optional<int64_t> q_offset, window_left, window_right;
  std::optional<double> scale, softcap;
  double dropout = 0;
  uint64_t seed = 0;
  std::array<int64_t, 4> dropout_origin{};

  const Array& operator[](const std::string& name) const { return arrays.at(name); }
  const Array* find(const std::string& name) const;
  // Adds an input, and asks for its gradient if it has one.
  Case& with(const std::string& name, Array array);

  DType type() const { return (*this)["q"].type; }
  Shape batch() const;
  int64_t q_len() const { return (*this)["q"].shape.end()[-3]; }
  int64_t kv_len() const { return (*this)["k"].shape.end()[-3]; }
  int64_t heads() const { return (*this)["q"].shape.end()[-2]; }
  int64_t kv_heads() const { return (*this)["k"].shape.end()[-2]; }
  int64_t dim() const { return (*this)["q"].shape.back(); }
  int64_t v_dim() const { return (*this)["v"].shape.back(); }
};

std::string describe(const Case& problem);

class Random {
 public:
  explicit Random(uint64_t seed) : engine_(seed) {}

  uint64_t bits() { return engine_(); }
  int64_t integer(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(bits() % (high - low + 1));
  }
  double uniform() { return static_cast<double>(bits() >> 11) * 0x1p-53; }
  bool chance(double probability) { return uniform() < probability; }
  // Mean 0 and variance 1.
  Array noise(DType type, const Shape& shape, Layout layout = Layout::kDense);

  template <class T>
  T choice(const std::vector<T>& options) {
    return options[bits() % options.size()];
  }

 private:
  std::mt19937_64 engine_;
};

struct Sizes {
  Shape batch = {1};
  int64_t q_len = 1, kv_len = 1, heads = 1, kv_heads = 1, dim = 64, v_dim = 64;
};

// Noise for q, k, v, d_out and d_lse, and no options.
Case plain_case(DType type, const Sizes& sizes, uint64_t seed = 0, Layout layout = Layout::kDense);

// What random problems draw from.
struct Choices {
  std::vector<DType> types = {DType::kBFloat16, DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                              DType::kFloat64};
  std::vector<int64_t> lengths = {1,  2,  3,   8,   17,  31,  48,  63, 64,
                                  65, 97, 128, 130, 193, 256, 259, 400};
  std::vector<int64_t> dims = {1,  3,  8,  20,  32,  32,  48,  64, 64,
                               64, 80, 96, 128, 128, 192, 256, 576};
  std::vector<Layout> layouts = {Layout::kDense,     Layout::kDense,   Layout::kDense,
                                 Layout::kSwapped,   Layout::kSwapped, Layout::kTransposed,
                                 Layout::kUnaligned, Layout::kReversed};
  // Sizes are drawn again until scores times head size stay below this.
  double most_work = 4e7;
  // The chances of these.
  double packed = 0.3, paged = 0.2, row_invariant = 0.15, functions = 0;
  bool tangents = false;
};

// Any option with any other. Padding holds NaN.
Case random_case(uint64_t seed, const Choices& choices = {});

}  // namespace trueattn::testing
