// A layer's call as a list of steps. Each layer checks its arguments and adds steps; a workspace
// query stops there, and a call goes on to run them.
#pragma once

#include <optional>
#include <span>
#include <variant>
#include <vector>

#include "base/arguments.h"
#include "layers/axes.h"
#include "layers/backend.h"
#include "trueattn/layers.h"

namespace trueattn::layers {

enum class Need { kRequired, kOptional };

class LayerPlan {
 public:
  LayerPlan(trueattn_pass pass, const trueattn_context* context, TensorReader::Data data);

  bool backward() const { return backward_; }
  // Whether tensors' contents can be checked.
  bool can_read_data() const { return has_data_ && context_.device.type == TRUEATTN_CPU; }

  // The tensor that decides the call's type and device. Read it first.
  Tensor main(const char* name, const trueattn_tensor* tensor, Access access = Access::kRead);

  // Any other input, whose shape the caller checks.
  Tensor tensor(const char* name, const trueattn_tensor* tensor, TypeList types);
  // Any other, which must have this shape and one of these types.
  std::optional<Tensor> tensor(const char* name, const trueattn_tensor* tensor, Need need,
                               Access access, std::span<const i64> shape, TypeList types);
  Tensor like(const Tensor& model, const char* name, const trueattn_tensor* tensor, Access access);
  // Written by the forward pass if it is given; needed by the backward pass.
  std::optional<Tensor> row_stats(const trueattn_tensor* tensor, const Tensor& main, AxisSet rows);

  // A row-major tensor in the workspace.
  Tensor scratch(DType type, std::span<const i64> shape);

  // The problem's arrays come from `spread`, and `columns` selects axes of `main`.
  void add_rows(RowProblem problem, const Tensor& main, AxisSet columns);
  void add_pool(const PoolProblem& problem) { steps_.emplace_back(problem); }
  void add_product(ProductProblem problem);

  // Fails if a step's class index is neither a class nor ignored.
  void check_class_indices() const;

  size_t workspace_bytes() const { return workspace_.bytes(); }
  void run() const;

 private:
  const Backend& backend() const;
  void cut(RowProblem& problem);
  void run(const RowProblem& problem) const;
  void run(const PoolProblem& problem) const { backend().run_pool(problem, context_); }
  void run(const ProductProblem& problem) const { backend().run_product(problem, context_); }

  bool backward_;
  bool has_data_;
  const trueattn_context* callers_context_;
  TensorReader reader_;
  Context context_{};
  Workspace workspace_;
  std::vector<std::variant<RowProblem, PoolProblem, ProductProblem>> steps_;
};

// Checks `axes` against the tensor's rank, and returns the others.
AxisSet other_axes(const Tensor& main, AxisSet axes);
void check_flags(u64 flags, u64 known);
void check_fraction(const char* name, double value);

void plan_layer(const trueattn_softmax_arguments& arguments, LayerPlan& plan);
void plan_layer(const trueattn_cross_entropy_arguments& arguments, LayerPlan& plan);
void plan_layer(const trueattn_activation_arguments& arguments, LayerPlan& plan);
void plan_layer(const trueattn_pool_arguments& arguments, LayerPlan& plan);
void plan_layer(const trueattn_norm_arguments& arguments, LayerPlan& plan);
void plan_layer(const trueattn_linear_arguments& arguments, LayerPlan& plan);

// The geometry of one of the `rank` pooled axes, for an input of this size.
PoolAxis read_pool_axis(const trueattn_pool_arguments& arguments, int axis, i64 size);
int read_pool_rank(const trueattn_pool_arguments& arguments);

}  // namespace trueattn::layers
