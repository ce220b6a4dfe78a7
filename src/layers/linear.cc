// The validator and steps of the linear layer.
#include <algorithm>
#include <array>
#include <utility>

#include "layers/plan.h"

namespace trueattn::layers {
namespace {

// Numbers the lines of all the tensors alike, by the leading axes of the first. A tensor with one
// axis repeats its line.
template <size_t kCount>
std::array<Lines, kCount> lines_of(const std::array<std::optional<Tensor>, kCount>& tensors) {
  const Tensor& main = tensors[0].value();
  std::array<Array, kCount> arrays{};
  std::array<Array*, kCount> pointers{};
  for (size_t i = 0; i < kCount; ++i) {
    if (tensors[i]) arrays[i] = spread(tensors[i], first_axes(tensors[i]->rank - 1));
    pointers[i] = &arrays[i];
  }
  const Axes axes = AxisMerger(main, pointers).merge(first_axes(main.rank - 1));
  std::array<Lines, kCount> lines{};
  for (size_t i = 0; i < kCount; ++i) {
    lines[i] = {arrays[i].data, arrays[i].field_stride, axes, {}};
    std::copy_n(arrays[i].stride, axes.rank, lines[i].stride);
  }
  return lines;
}

bool is_column_major(const Lines& lines) {
  return lines.axes.rank == 1 && distance(lines.stride[0]) < distance(lines.step);
}

Lines transposed(const Lines& lines, i64 length) {
  return {lines.data, lines.stride[0], {1, length, {length}}, {lines.step}};
}

// Where it can, this makes lines of the elements that are neighbours in memory.
Factor factor_of(const Lines& lines, i64 length, bool keeps_lines) {
  if (is_column_major(lines)) return {transposed(lines, length), !keeps_lines};
  return {lines, keeps_lines};
}

// A gradient has the strides of its input, so it may be column-major. It is then written as the
// transpose of the product with the factors exchanged.
void add_gradient(ProductProblem p, LayerPlan& plan) {
  if (is_column_major(p.result)) {
    p.result = transposed(p.result, p.columns);
    std::swap(p.left, p.right);
    std::swap(p.rows, p.columns);
  }
  plan.add_product(p);
}

// (N), or the shape of the result.
std::optional<Tensor> read_bias(const char* name, const trueattn_tensor* tensor, Access access,
                                const Tensor& result, LayerPlan& plan) {
  const bool is_whole = tensor != nullptr && tensor->ndim == result.rank;
  return plan.tensor(name, tensor, Need::kOptional, access,
                     is_whole ? result.shape() : result.shape().last(1), {result.type});
}

void add_bias_gradient(const Tensor& d_y, const Tensor& d_bias, LayerPlan& plan) {
  const AxisSet all = first_axes(d_y.rank);
  const AxisSet summed = first_axes(d_y.rank - d_bias.rank);
  RowProblem p{};
  p.program = RowProgramId::kNormParameters;
  p.summarizes = true;
  p.arrays[kDY] = spread(d_y, all);
  p.arrays[kDBias] = spread(d_bias, all & ~summed);
  plan.add_rows(p, d_y, summed);
}

}  // namespace

void plan_layer(const trueattn_linear_arguments& a, LayerPlan& plan) {
  const Tensor x = plan.main("x", a.x);
  if (x.rank == 0) fail_value("x has shape (); expected at least one axis");
  const Tensor weight = plan.tensor("weight", a.weight, {x.type});
  const i64 inputs = x.shape().back();
  if (weight.rank != 2 || weight.size[1] != inputs) {
    fail_value("weight has shape ", shape_text(weight.shape()), "; expected (N, ", inputs,
               "), since x has shape ", shape_text(x.shape()));
  }
  const i64 outputs = weight.size[0];
  Tensor model = x;
  model.size[x.rank - 1] = outputs;
  const auto [weights] = lines_of<1>({weight});

  if (!plan.backward()) {
    const Tensor y = plan.like(model, "y", a.y, Access::kWrite);
    const auto bias = read_bias("bias", a.bias, Access::kRead, y, plan);
    const auto [xs, ys, biases] = lines_of<3>({x, y, bias});
    plan.add_product({.type = x.type,
                      .rows = xs.axes.count,
                      .columns = outputs,
                      .depth = inputs,
                      .left = factor_of(xs, inputs, true),
                      .right = factor_of(weights, inputs, true),
                      .result = ys,
                      .bias = biases,
                      .has_bias = bias.has_value()});
    return;
  }

  const Tensor d_y = plan.like(model, "d_y", a.d_y, Access::kRead);
  if (a.d_x != nullptr) {
    const auto [d_ys, d_xs] = lines_of<2>({d_y, plan.like(x, "d_x", a.d_x, Access::kWrite)});
    add_gradient({.type = x.type,
                  .rows = d_ys.axes.count,
                  .columns = inputs,
                  .depth = outputs,
                  .left = factor_of(d_ys, outputs, true),
                  .right = factor_of(weights, inputs, false),
                  .result = d_xs},
                 plan);
  }
  if (a.d_weight != nullptr) {
    const auto [d_ys, xs] = lines_of<2>({d_y, x});
    add_gradient(
        {.type = x.type,
         .rows = outputs,
         .columns = inputs,
         .depth = xs.axes.count,
         .left = factor_of(d_ys, outputs, false),
         .right = factor_of(xs, inputs, false),
         .result = lines_of<1>({plan.like(weight, "d_weight", a.d_weight, Access::kWrite)})[0]},
        plan);
  }
  if (const auto d_bias = read_bias("d_bias", a.d_bias, Access::kWrite, d_y, plan)) {
    add_bias_gradient(d_y, *d_bias, plan);
  }
}

}  // namespace trueattn::layers
