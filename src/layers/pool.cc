// The validator and steps of pooling.
#include <cmath>
#include <limits>

#include "layers/plan.h"

namespace trueattn::layers {
namespace {

int read_size(const char* name, int axis, i64 value, i64 least) {
  if (value < least || value > kMaxPoolSize) {
    fail_value(name, "[", axis, "] is ", value, "; expected an integer from ", least, " to ",
               kMaxPoolSize);
  }
  return static_cast<int>(value);
}

PoolAxis absent_axis() { return {1, 1, 1, 1, 1, 0, 0, Divider::by(1), Divider::by(1)}; }

// Whether every window of a mean counts all its taps. Only the outer two can fall short.
bool counts_whole_windows(const PoolAxis& axis, bool with_padding) {
  return axis.counted(0, with_padding) == axis.window &&
         axis.counted(axis.outputs - 1, with_padding) == axis.window;
}

void read_divisor(const trueattn_pool_arguments& a, PoolProblem& p) {
  p.counts_padding = (a.flags & TRUEATTN_POOL_EXCLUDE_PADDING) == 0;
  if (p.maximum && a.divisor != 0) fail_value("divisor is ", a.divisor, "; a maximum takes none");
  double taps = 1;
  double elements = 1;
  bool uniform = true;
  for (const PoolAxis& axis : {p.z, p.y, p.x}) {
    taps *= axis.window;
    elements *= greater(lesser(axis.window, axis.inputs), 1);
    uniform = uniform && counts_whole_windows(axis, p.counts_padding);
  }
  p.divisor = a.divisor != 0 ? static_cast<double>(a.divisor) : uniform ? taps : 0;
  p.term_scale = std::exp2(-std::ceil(std::log2(elements)));
}

PoolProblem read_geometry(const trueattn_pool_arguments& a, const Tensor& input) {
  if (a.kind != TRUEATTN_POOL_MAX && a.kind != TRUEATTN_POOL_MEAN) {
    fail_value("kind is ", a.kind, "; expected TRUEATTN_POOL_MAX or TRUEATTN_POOL_MEAN");
  }
  const int rank = read_pool_rank(a);
  if (input.rank < rank) {
    fail_value(input.name, " has shape ", shape_text(input.shape()), "; expected at least ", rank,
               " axes to pool");
  }
  std::array<PoolAxis, 3> axes{absent_axis(), absent_axis(), absent_axis()};
  double elements = 1;
  for (int axis = 0; axis < rank; ++axis) {
    axes[3 - rank + axis] = read_pool_axis(a, axis, input.size[input.rank - rank + axis]);
    elements *= axes[3 - rank + axis].inputs;
  }
  if (elements > std::numeric_limits<int>::max()) {
    fail_value(input.name, " has shape ", shape_text(input.shape()),
               "; expected its pooled axes to hold fewer than 2^31 elements");
  }
  PoolProblem p{};
  p.type = input.type;
  p.maximum = a.kind == TRUEATTN_POOL_MAX;
  p.z = axes[0];
  p.y = axes[1];
  p.x = axes[2];
  read_divisor(a, p);
  return p;
}

struct Pass {
  bool backward;
  std::optional<Tensor> source, destination, indices;
};

void add_pass(PoolProblem p, const Tensor& input, int rank, const Pass& pass, LayerPlan& plan) {
  const AxisSet all = first_axes(input.rank);
  p.backward = pass.backward;
  p.source = spread(pass.source, all);
  p.destination = spread(pass.destination, all);
  p.indices = spread(pass.indices, all);
  const std::array<Array*, 3> arrays{&p.source, &p.destination, &p.indices};
  AxisMerger merger(input, arrays);
  p.planes = merger.merge(first_axes(input.rank - rank));
  for (int from_end = 3; from_end > 0; --from_end) {
    merger.keep(from_end <= rank ? input.rank - from_end : -1);
  }
  const Array& inputs = pass.backward ? p.destination : p.source;
  p.planes_are_inner = distance(inputs.stride[0]) < distance(p.x_stride(inputs));
  if (p.planes.count > 0 && (!pass.backward || input.elements() > 0)) plan.add_pool(p);
}

}  // namespace

int read_pool_rank(const trueattn_pool_arguments& a) {
  if (a.rank < 1 || a.rank > 3) fail_value("rank is ", a.rank, "; expected 1, 2 or 3");
  check_flags(a.flags, TRUEATTN_POOL_CEIL | TRUEATTN_POOL_EXCLUDE_PADDING);
  return static_cast<int>(a.rank);
}

PoolAxis read_pool_axis(const trueattn_pool_arguments& a, int axis, i64 size) {
  PoolAxis result{};
  result.inputs = read_size("the size of pooled axes", axis, size, 0);
  result.window = read_size("window", axis, a.window[axis], 1);
  result.stride =
      a.stride[axis] == 0 ? result.window : read_size("stride", axis, a.stride[axis], 1);
  result.dilation = a.dilation[axis] == 0 ? 1 : read_size("dilation", axis, a.dilation[axis], 1);
  result.before = read_size("padding_before", axis, a.padding_before[axis], 0);
  result.after = read_size("padding_after", axis, a.padding_after[axis], 0);
  result.by_stride = Divider::by(result.stride);
  result.by_dilation = Divider::by(result.dilation);

  const i64 padded =
      read_size("the padded size of pooled axes", axis, size + result.before + result.after, 0);
  const i64 extent =
      read_size("the dilated window", axis, i64{result.window - 1} * result.dilation + 1, 1);
  const bool ceil = (a.flags & TRUEATTN_POOL_CEIL) != 0;
  const i64 slack = padded - extent + (ceil ? result.stride - 1 : 0);
  if (slack < 0 || padded == 0) {
    fail_value("window[", axis, "] spans ", extent, " elements; expected at most ", padded,
               ", its axis with the padding");
  }
  const i64 fitting = padded >= extent ? (padded - extent) / result.stride + 1 : 0;
  const bool overhangs = slack / result.stride == fitting &&
                         (fitting == 0 || fitting * result.stride < size + result.before);
  result.outputs = static_cast<int>(fitting + (overhangs ? 1 : 0));
  return result;
}

void plan_layer(const trueattn_pool_arguments& a, LayerPlan& plan) {
  const Tensor input =
      plan.backward() ? plan.main("d_x", a.d_x, Access::kWrite) : plan.main("x", a.x);
  const PoolProblem p = read_geometry(a, input);
  const int rank = read_pool_rank(a);
  std::vector<i64> shape = sizes_of(input, first_axes(input.rank - rank));
  const std::array<i64, 3> outputs{p.z.outputs, p.y.outputs, p.x.outputs};
  shape.insert(shape.end(), outputs.end() - rank, outputs.end());

  if (!p.maximum && a.indices != nullptr) fail_value("indices is given; a mean has none");
  const Access access = plan.backward() ? Access::kRead : Access::kWrite;
  const auto output = plan.tensor(plan.backward() ? "d_y" : "y", plan.backward() ? a.d_y : a.y,
                                  Need::kRequired, access, shape, {input.type});
  auto indices = plan.tensor("indices", a.indices, Need::kOptional, access, shape, kIndexTypes);
  if (!plan.backward()) return add_pass(p, input, rank, {false, input, output, indices}, plan);

  if (p.maximum && !indices) {
    const Tensor x = plan.like(input, "x", a.x, Access::kRead);
    indices = plan.scratch(DType::kInt32, shape);
    add_pass(p, x, rank, {false, x, std::nullopt, indices}, plan);
  }
  add_pass(p, input, rank, {true, output, input, indices}, plan);
}

}  // namespace trueattn::layers
