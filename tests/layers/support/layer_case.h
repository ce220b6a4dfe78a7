// One forward and backward call of a layer through the C ABI, on some device.
#pragma once

#include <array>
#include <set>
#include <variant>

#include "support/run.h"

namespace trueattn::testing {

inline constexpr std::array kAllTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                                         DType::kFloat64};

using LayerOptions = std::variant<trueattn_softmax_arguments, trueattn_cross_entropy_arguments,
                                  trueattn_activation_arguments, trueattn_pool_arguments,
                                  trueattn_norm_arguments, trueattn_linear_arguments>;

struct LayerCase {
  LayerOptions options;  // Its size and tensors are filled in by `run`.
  Arrays arrays;         // Inputs and poisoned outputs, by the name of their field.
  std::set<std::string> withheld_from_backward;

  template <class Arguments>
  Arguments& as() {
    return std::get<Arguments>(options);
  }
};

// Cases with seeded inputs and all gradients. Results take `result_layout`.
struct Form {
  DType type;
  Shape shape;
  Layout layout = Layout::kDense;
  Layout result_layout = layout;
};

LayerCase softmax_case(const Form& form, uint64_t axes, uint64_t flags);
// Dense targets if `target_type` is a float type or bool, else indices.
LayerCase cross_entropy_case(const Form& form, uint64_t axes, DType target_type, int64_t reduction);
LayerCase activation_case(const Form& form, int64_t kind);
LayerCase pool_case(const Form& form, trueattn_pool_arguments options);
LayerCase norm_case(const Form& form, uint64_t axes, int64_t kind, DType parameter_type);
LayerCase linear_case(const Form& form, int64_t outputs, Layout weight_layout = Layout::kDense);

// The same case with no gradient to compute.
LayerCase forward_only(LayerCase layer);

// One small case of each layer in each type.
std::vector<LayerCase> cases_of_every_kernel();

Array random_array(DType type, const Shape& shape, uint64_t seed, Layout layout = Layout::kDense,
                   double mean = 0, double spread = 1);
// The entries of `all` on the axes whose bit is set.
Shape select_axes(const Shape& all, uint64_t axes);

// Every array after both passes. Throws the library's message on failure.
Arrays run(const LayerCase& layer, Device& device);
std::string describe(const LayerCase& layer);

}  // namespace trueattn::testing
