// The validators and steps of the layers that work on rows.
#include <algorithm>
#include <bit>
#include <cmath>

#include "layers/plan.h"

namespace trueattn::layers {
namespace {

constexpr Access kRead = Access::kRead;
constexpr Access kWrite = Access::kWrite;

// y for the forward pass; d_y and d_x for the backward pass.
template <class Arguments>
void add_results(const Arguments& a, LayerPlan& plan, const Tensor& main, RowProblem& p) {
  const AxisSet all = first_axes(main.rank);
  if (plan.backward()) {
    p.arrays[kDY] = spread(plan.like(main, "d_y", a.d_y, kRead), all);
    if (a.d_x != nullptr) p.arrays[kDX] = spread(plan.like(main, "d_x", a.d_x, kWrite), all);
  } else {
    p.arrays[kY] = spread(plan.like(main, "y", a.y, kWrite), all);
  }
  p.applies = !plan.backward() || p.has(kDX);
}

CrossEntropyOptions read_options(const trueattn_cross_entropy_arguments& a) {
  check_flags(a.flags, TRUEATTN_HAS_IGNORE_INDEX);
  check_fraction("label_smoothing", a.label_smoothing);
  if (a.reduction < TRUEATTN_REDUCE_MEAN || a.reduction > TRUEATTN_REDUCE_NONE) {
    fail_value("reduction is ", a.reduction, "; expected one of the TRUEATTN_REDUCE constants");
  }
  if (a.first_index != 0 && a.first_index != 1) {
    fail_value("first_index is ", a.first_index, "; expected 0 or 1");
  }
  if ((a.indices == nullptr) == (a.targets == nullptr)) {
    fail_value("indices and targets are both ", a.indices == nullptr ? "NULL" : "given",
               "; expected one of them");
  }
  if (a.indices != nullptr && std::popcount(a.axes) != 1) {
    fail_value("axes is ", a.axes, "; with indices, expected it to select one axis");
  }
  const bool ignores = (a.flags & TRUEATTN_HAS_IGNORE_INDEX) != 0;
  if (ignores && a.indices == nullptr) {
    fail_value("ignore_index is ", a.ignore_index, "; expected none with dense targets");
  }
  return {static_cast<Reduction>(a.reduction), ignores, a.ignore_index, a.first_index,
          a.label_smoothing};
}

// Sums the rows' losses, and leaves a mean's divisor in the first row of `stats`.
void add_total(const RowProblem& losses, Tensor terms, const Tensor& loss, LayerPlan& plan) {
  const AxisSet all = first_axes(terms.rank - 1);
  RowProblem p{};
  p.program = RowProgramId::kCrossEntropyTotal;
  p.summarizes = true;
  p.cross_entropy = losses.cross_entropy;
  p.arrays[kX] = spread(terms, all);
  p.arrays[kY] = spread(loss, 0);
  const Array& stats = losses[kStats];
  p.arrays[kStats] = {
      stats.data, stats.type, stats.present && terms.elements() > 0, stats.field_stride, {}};
  --terms.rank;
  plan.add_rows(p, terms, all);
}

NormOptions read_options(const trueattn_norm_arguments& a, bool backward) {
  if (a.kind < TRUEATTN_NORM_LAYER || a.kind > TRUEATTN_NORM_BATCH) {
    fail_value("kind is ", a.kind, "; expected one of the TRUEATTN_NORM kinds");
  }
  check_flags(a.flags, TRUEATTN_NORM_USE_RUNNING);
  if (!(a.epsilon >= 0 && std::isfinite(a.epsilon))) {
    fail_value("epsilon is ", a.epsilon, "; expected a finite number >= 0");
  }
  const bool use_running = (a.flags & TRUEATTN_NORM_USE_RUNNING) != 0;
  const bool has_running = a.running_mean != nullptr || a.running_variance != nullptr;
  if (a.kind != TRUEATTN_NORM_BATCH && (use_running || has_running)) {
    fail_value("kind is ", a.kind, "; with running statistics, expected TRUEATTN_NORM_BATCH");
  }
  if (has_running && !use_running && !backward) check_fraction("momentum", a.momentum);
  return {static_cast<Norm>(a.kind), use_running, a.epsilon, a.momentum};
}

void add_running_statistics(const trueattn_norm_arguments& a, LayerPlan& plan, const Tensor& x,
                            RowProblem& p) {
  if (!p.norm.use_running && a.running_mean == nullptr && a.running_variance == nullptr) return;
  const AxisSet rows = other_axes(x, a.axes);
  const auto read = [&](const char* name, const trueattn_tensor* tensor) {
    return spread(plan.tensor(name, tensor, Need::kRequired, p.norm.use_running ? kRead : kWrite,
                              sizes_of(x, rows), kFloatTypes),
                  rows);
  };
  const Array mean = read("running_mean", a.running_mean);
  const Array variance = read("running_variance", a.running_variance);
  // An empty batch leaves them as they are.
  if (!p.norm.use_running && x.elements() == 0) return;
  if (!p.norm.use_running && sizes_of(x, a.axes) == std::vector<i64>(std::popcount(a.axes), 1)) {
    fail_value("x has shape ", shape_text(x.shape()),
               "; to update running_variance, expected more than one value for each channel");
  }
  p.arrays[kRunningMean] = mean;
  p.arrays[kRunningVariance] = variance;
}

}  // namespace

void plan_layer(const trueattn_activation_arguments& a, LayerPlan& plan) {
  const Tensor x = plan.main("x", a.x);
  if (a.kind < TRUEATTN_RELU || a.kind > TRUEATTN_GELU_TANH) {
    fail_value("kind is ", a.kind, "; expected an activation, TRUEATTN_RELU to TRUEATTN_GELU_TANH");
  }
  if (!std::isfinite(a.alpha)) fail_value("alpha is ", a.alpha, "; expected a finite number");
  RowProblem p{};
  p.program =
      plan.backward() ? RowProgramId::kActivationBackward : RowProgramId::kActivationForward;
  p.activation = {static_cast<Activation>(a.kind), a.alpha};
  p.arrays[kX] = spread(x, first_axes(x.rank));
  add_results(a, plan, x, p);
  if (p.applies && x.elements() > 0) plan.add_rows(p, x, first_axes(x.rank));
}

void plan_layer(const trueattn_softmax_arguments& a, LayerPlan& plan) {
  const bool from_output = plan.backward() && a.x == nullptr && a.y != nullptr;
  const Tensor main = from_output ? plan.main("y", a.y) : plan.main("x", a.x);
  other_axes(main, a.axes);
  check_flags(a.flags, TRUEATTN_SOFTMAX_LOG | TRUEATTN_SOFTMAX_SHARE_INFINITY);
  RowProblem p{};
  p.program = plan.backward() ? RowProgramId::kSoftmaxBackward : RowProgramId::kSoftmaxForward;
  p.summarizes = true;
  p.softmax = {(a.flags & TRUEATTN_SOFTMAX_LOG) != 0,
               (a.flags & TRUEATTN_SOFTMAX_SHARE_INFINITY) != 0};
  p.arrays[from_output ? kY : kX] = spread(main, first_axes(main.rank));
  add_results(a, plan, main, p);
  if (p.applies && main.elements() > 0) plan.add_rows(p, main, a.axes);
}

void plan_layer(const trueattn_cross_entropy_arguments& a, LayerPlan& plan) {
  const Tensor logits = plan.main("logits", a.logits);
  const AxisSet rows = other_axes(logits, a.axes);
  const AxisSet all = rows | a.axes;
  const std::vector<i64> classes = sizes_of(logits, a.axes);
  std::vector<i64> row_shape = sizes_of(logits, rows);
  if (std::ranges::count(classes, 0) > 0) {
    fail_value("logits has shape ", shape_text(logits.shape()), "; expected at least one class");
  }
  RowProblem p{};
  p.cross_entropy = read_options(a);
  const auto targets = plan.tensor(
      "targets", a.targets, Need::kOptional, kRead, logits.shape(),
      {DType::kBFloat16, DType::kFloat16, DType::kFloat32, DType::kFloat64, DType::kBool});
  p.arrays[kX] = spread(logits, all);
  p.arrays[kTargets] = spread(targets, all);
  p.arrays[kIndices] = spread(
      plan.tensor("indices", a.indices, Need::kOptional, kRead, row_shape, kIndexTypes), rows);
  p.arrays[kWeight] = spread(
      plan.tensor("class_weights", a.class_weights, Need::kOptional, kRead, classes, kFloatTypes),
      a.axes);
  p.arrays[kStats] = spread(plan.row_stats(a.row_stats, logits, rows), rows);

  const bool reduces = p.cross_entropy.reduction != Reduction::kNone;
  const AxisSet loss_axes = reduces ? 0 : rows;
  const auto read_loss = [&](const char* name, const trueattn_tensor* tensor, Access access) {
    return plan
        .tensor(name, tensor, Need::kRequired, access, sizes_of(logits, loss_axes),
                {logits.type, sum_type(logits.type)})
        .value();
  };
  if (plan.backward()) {
    p.program = RowProgramId::kCrossEntropyBackward;
    p.arrays[kDY] = spread(read_loss("d_loss", a.d_loss, kRead), loss_axes);
    if (a.d_logits != nullptr) {
      p.arrays[kDX] = spread(plan.like(logits, "d_logits", a.d_logits, kWrite), all);
    }
    if (a.d_targets != nullptr) {
      if (!targets || targets->type == DType::kBool) {
        fail_value("d_targets is given; expected it only with targets of a float type");
      }
      p.arrays[kDTargets] = spread(plan.like(*targets, "d_targets", a.d_targets, kWrite), all);
    }
    p.applies = p.has(kDX) || p.has(kDTargets);
    if (p.applies) plan.add_rows(p, logits, a.axes);
  } else {
    const Tensor loss = read_loss("loss", a.loss, kWrite);
    row_shape.push_back(2);
    const Tensor terms = reduces ? plan.scratch(sum_type(logits.type), row_shape) : loss;
    p.program = RowProgramId::kCrossEntropyForward;
    p.summarizes = true;
    p.arrays[kY] = spread(terms, rows);
    plan.add_rows(p, logits, a.axes);
    if (reduces) add_total(p, terms, loss, plan);
  }
  if (plan.can_read_data()) plan.check_class_indices();
}

void plan_layer(const trueattn_norm_arguments& a, LayerPlan& plan) {
  const Tensor x = plan.main("x", a.x);
  const AxisSet rows = other_axes(x, a.axes);
  RowProblem p{};
  p.norm = read_options(a, plan.backward());
  const bool batch = p.norm.kind == Norm::kBatch;
  const auto parameter = [&](const char* name, const trueattn_tensor* tensor, Access access) {
    const AxisSet axes = batch ? rows : a.axes;
    return spread(
        plan.tensor(name, tensor, Need::kOptional, access, sizes_of(x, axes), kFloatTypes), axes);
  };
  p.arrays[kX] = spread(x, rows | a.axes);
  p.arrays[kWeight] = parameter("weight", a.weight, kRead);
  p.arrays[kStats] = spread(plan.row_stats(a.row_stats, x, rows), rows);
  add_results(a, plan, x, p);
  p.summarizes = !p.norm.use_running;
  if (!plan.backward()) {
    p.program = RowProgramId::kNormForward;
    p.arrays[kBias] = parameter("bias", a.bias, kRead);
    add_running_statistics(a, plan, x, p);
    plan.add_rows(p, x, a.axes);
    return;
  }

  p.program = RowProgramId::kNormBackward;
  if (!batch) {
    if (p.applies) plan.add_rows(p, x, a.axes);
    p.program = RowProgramId::kNormParameters;
    p.applies = false;
    p.arrays[kDX] = p.arrays[kWeight] = {};
  }
  p.arrays[kDWeight] = parameter("d_weight", a.d_weight, kWrite);
  p.arrays[kDBias] = parameter("d_bias", a.d_bias, kWrite);
  const bool sums_parameters = p.has(kDWeight) || p.has(kDBias);
  p.summarizes = p.summarizes || sums_parameters;
  if (p.applies || sums_parameters) plan.add_rows(p, x, batch ? a.axes : rows);
}

}  // namespace trueattn::layers
