#include "support/layer_case.h"

#include <random>
#include <stdexcept>

namespace trueattn::testing {
namespace {

using Lookup = std::function<const trueattn_tensor*(const char*)>;

void expect_ok(trueattn_status status) {
  if (status != TRUEATTN_OK) throw std::runtime_error(trueattn_last_error());
}

#define TRUEATTN_BIND(field) a.field = find(#field)

template <class Arguments>
void bind_values(Arguments& a, const Lookup& find) {
  TRUEATTN_BIND(x), TRUEATTN_BIND(y), TRUEATTN_BIND(d_y), TRUEATTN_BIND(d_x);
}

// Each fills in the tensors, and returns the layer's two functions.
auto prepare(trueattn_softmax_arguments& a, const Lookup& find) {
  bind_values(a, find);
  return std::pair(&trueattn_softmax_workspace, &trueattn_softmax);
}

auto prepare(trueattn_cross_entropy_arguments& a, const Lookup& find) {
  TRUEATTN_BIND(logits), TRUEATTN_BIND(indices), TRUEATTN_BIND(targets);
  TRUEATTN_BIND(class_weights), TRUEATTN_BIND(loss), TRUEATTN_BIND(row_stats);
  TRUEATTN_BIND(d_loss), TRUEATTN_BIND(d_logits), TRUEATTN_BIND(d_targets);
  return std::pair(&trueattn_cross_entropy_workspace, &trueattn_cross_entropy);
}

auto prepare(trueattn_activation_arguments& a, const Lookup& find) {
  bind_values(a, find);
  return std::pair(&trueattn_activation_workspace, &trueattn_activation);
}

auto prepare(trueattn_pool_arguments& a, const Lookup& find) {
  bind_values(a, find);
  TRUEATTN_BIND(indices);
  return std::pair(&trueattn_pool_workspace, &trueattn_pool);
}

auto prepare(trueattn_norm_arguments& a, const Lookup& find) {
  bind_values(a, find);
  TRUEATTN_BIND(weight), TRUEATTN_BIND(bias), TRUEATTN_BIND(d_weight), TRUEATTN_BIND(d_bias);
  TRUEATTN_BIND(running_mean), TRUEATTN_BIND(running_variance), TRUEATTN_BIND(row_stats);
  return std::pair(&trueattn_norm_workspace, &trueattn_norm);
}

auto prepare(trueattn_linear_arguments& a, const Lookup& find) {
  bind_values(a, find);
  TRUEATTN_BIND(weight), TRUEATTN_BIND(bias), TRUEATTN_BIND(d_weight), TRUEATTN_BIND(d_bias);
  return std::pair(&trueattn_linear_workspace, &trueattn_linear);
}

#undef TRUEATTN_BIND

// Supplies exactly the workspace that is asked for, poisoned and misaligned.
template <class Arguments>
void run_pass(Arguments arguments, trueattn_pass pass, const Lookup& find, Device& device) {
  arguments.struct_size = sizeof(arguments);
  const auto [query, call] = prepare(arguments, find);
  trueattn_context context = device.context();
  expect_ok(query(&arguments, pass, &context, &context.workspace_bytes));
  const std::vector<uint8_t> poison(context.workspace_bytes + 1, 0xff);
  context.workspace = static_cast<char*>(device.upload(poison.data(), poison.size())) + 1;
  expect_ok(call(&arguments, pass, &context));
}

Arrays values_and_gradients(const Form& form, const Shape& result_shape, double spread) {
  return {{"x", random_array(form.type, form.shape, 1, form.layout, 0, spread)},
          {"y", Array(form.type, result_shape, form.result_layout)},
          {"d_y", random_array(form.type, result_shape, 2, form.result_layout)},
          {"d_x", Array(form.type, form.shape, form.result_layout)}};
}

Array new_row_stats(const Form& form, uint64_t axes) {
  return {sum_type(form.type), select_axes(form.shape, ~axes) + Shape{TRUEATTN_ROW_STATS},
          form.result_layout};
}

}  // namespace

Array random_array(DType type, const Shape& shape, uint64_t seed, Layout layout, double mean,
                   double spread) {
  std::mt19937_64 bits(seed);
  const auto uniform = [&] { return static_cast<double>(bits() >> 11) * 0x1p-52 - 1; };
  // Three of these have variance 1.
  return Array(type, shape, layout).fill([&](const Shape& /*index*/) {
    double sum = 0;
    for (int i = 0; i < 3; ++i) sum += uniform();
    return mean + spread * sum;
  });
}

Shape select_axes(const Shape& all, uint64_t axes) {
  Shape selected;
  for (size_t axis = 0; axis < all.size(); ++axis) {
    if ((axes >> axis & 1) != 0) selected.push_back(all[axis]);
  }
  return selected;
}

LayerCase softmax_case(const Form& form, uint64_t axes, uint64_t flags) {
  return {trueattn_softmax_arguments{.axes = axes, .flags = flags},
          values_and_gradients(form, form.shape, 4)};
}

LayerCase cross_entropy_case(const Form& form, uint64_t axes, DType target_type,
                             int64_t reduction) {
  const Shape rows = select_axes(form.shape, ~axes);
  const Shape loss_shape = reduction == TRUEATTN_REDUCE_NONE ? rows : Shape{};
  Arrays arrays{{"logits", random_array(form.type, form.shape, 1, form.layout, 0, 3)},
                {"loss", Array(form.type, loss_shape, form.result_layout)},
                {"row_stats", new_row_stats(form, axes)},
                {"d_loss", random_array(form.type, loss_shape, 2, form.layout, 2)},
                {"d_logits", Array(form.type, form.shape, form.result_layout)}};
  std::mt19937_64 bits(3);  // NOLINT(cert-msc32-c,cert-msc51-cpp)
  if (target_type == DType::kBool) {
    arrays["targets"] = Array(target_type, form.shape, form.layout).fill([&](const Shape&) {
      return bits() % 4 == 0 ? 1 : 0;
    });
  } else if (target_type <= DType::kFloat64) {
    arrays["targets"] = random_array(target_type, form.shape, 3, form.layout, 0.25, 0.25);
    arrays["d_targets"] = Array(target_type, form.shape, form.result_layout);
  } else {
    const int64_t classes = select_axes(form.shape, axes).at(0);
    arrays["indices"] = Array(target_type, rows, form.layout).fill([&](const Shape&) {
      return static_cast<double>(bits() % classes);
    });
  }
  return {trueattn_cross_entropy_arguments{.axes = axes, .reduction = reduction}, arrays};
}

LayerCase activation_case(const Form& form, int64_t kind) {
  return {trueattn_activation_arguments{.kind = kind, .alpha = 1.5},
          values_and_gradients(form, form.shape, 4)};
}

LayerCase pool_case(const Form& form, trueattn_pool_arguments options) {
  options.struct_size = sizeof(options);
  Shape pooled = form.shape;
  const size_t first = pooled.size() - options.rank;
  expect_ok(trueattn_pool_sizes(&options, &form.shape[first], &pooled[first]));
  LayerCase layer{options, values_and_gradients(form, pooled, 1)};
  if (options.kind == TRUEATTN_POOL_MAX) {
    layer.arrays["indices"] = Array(DType::kInt32, pooled, form.result_layout);
  }
  return layer;
}

LayerCase norm_case(const Form& form, uint64_t axes, int64_t kind, DType parameter_type) {
  const bool batch = kind == TRUEATTN_NORM_BATCH;
  const Shape shape = select_axes(form.shape, batch ? ~axes : axes);
  Arrays arrays = values_and_gradients(form, form.shape, 1);
  arrays["x"] = random_array(form.type, form.shape, 1, form.layout, 1, 2);
  arrays["row_stats"] = new_row_stats(form, axes);
  arrays["weight"] = random_array(parameter_type, shape, 3, form.layout, 1, 0.5);
  arrays["bias"] = random_array(parameter_type, shape, 4, form.layout);
  arrays["d_weight"] = arrays["d_bias"] = Array(parameter_type, shape, form.result_layout);
  if (batch) {
    arrays["running_mean"] = random_array(parameter_type, shape, 5, form.layout);
    arrays["running_variance"] = random_array(parameter_type, shape, 6, form.layout, 2, 0.5);
  }
  return {trueattn_norm_arguments{.kind = kind, .axes = axes, .epsilon = 1e-5, .momentum = 0.25},
          arrays};
}

LayerCase linear_case(const Form& form, int64_t outputs, Layout weight_layout) {
  Shape result_shape = form.shape;
  result_shape.back() = outputs;
  const Shape weight_shape{outputs, form.shape.back()};
  Arrays arrays = values_and_gradients(form, result_shape, 1);
  arrays["weight"] = random_array(form.type, weight_shape, 3, weight_layout);
  arrays["bias"] = random_array(form.type, {outputs}, 4, weight_layout);
  arrays["d_weight"] = Array(form.type, weight_shape, weight_layout);
  arrays["d_bias"] = Array(form.type, {outputs}, weight_layout);
  return {trueattn_linear_arguments{}, arrays};
}

LayerCase forward_only(LayerCase layer) {
  for (const char* name : {"d_x", "d_logits", "d_targets", "d_weight", "d_bias"}) {
    layer.arrays.erase(name);
  }
  return layer;
}

std::vector<LayerCase> cases_of_every_kernel() {
  std::vector<LayerCase> cases;
  for (const DType type : kAllTypes) {
    const Form form{type, {2, 8}};
    cases.insert(cases.end(),
                 {activation_case(form, TRUEATTN_GELU), softmax_case(form, 2, 0),
                  cross_entropy_case(form, 2, DType::kInt64, TRUEATTN_REDUCE_MEAN),
                  norm_case(form, 2, TRUEATTN_NORM_LAYER, type), linear_case(form, 8),
                  pool_case(form, {.kind = TRUEATTN_POOL_MAX, .rank = 1, .window = {2}})});
  }
  return cases;
}

Arrays run(const LayerCase& layer, Device& device) {
  device.release();
  Arrays arrays = layer.arrays;
  std::map<std::string, trueattn_tensor> tensors;
  for (auto& [name, array] : arrays) {
    void* data =
        array.size() == 0 ? nullptr : device.upload(array.storage.data(), array.storage.size());
    tensors[name] = array.view(data, device.id());
  }
  for (const trueattn_pass pass : {TRUEATTN_FORWARD, TRUEATTN_BACKWARD}) {
    const Lookup find = [&](const char* name) -> const trueattn_tensor* {
      const bool withheld =
          pass == TRUEATTN_BACKWARD && layer.withheld_from_backward.contains(name);
      return tensors.contains(name) && !withheld ? &tensors[name] : nullptr;
    };
    std::visit([&](const auto& options) { run_pass(options, pass, find, device); }, layer.options);
  }
  for (auto& [name, array] : arrays) {
    if (array.size() > 0)
      device.download(array.storage.data(), tensors[name].data, array.storage.size());
  }
  return arrays;
}

std::string describe(const LayerCase& layer) {
  std::string text;
  for (const auto& [name, array] : layer.arrays) text += name + "=" + describe(array) + " ";
  return text;
}

}  // namespace trueattn::testing
