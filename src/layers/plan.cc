#include "layers/plan.h"

#include <algorithm>
#include <cstdlib>

#include "base/call_counts.h"

namespace trueattn::layers {
namespace {

// One thread merges a row's parts, one after the other.
constexpr i64 kMaxSummarizedParts = 256;
// Between closer columns, too few rows fit to fill a vector.
constexpr i64 kAcrossStride = 8;

bool is_split(const RowProblem& problem) { return problem.summarizes && problem.parts > 1; }

// Lanes take whichever lie closer in memory, rows or columns.
bool goes_across(const RowProblem& problem) {
  const Role lead = problem.has(kX) ? kX : problem.has(kY) ? kY : kDY;
  const i64 column_stride = problem.column_strides(lead)[0];
  // The two ways sum in different orders, and a row that is alone has no neighbour to judge by.
  if (problem.is_row_invariant()) return std::abs(column_stride) >= kAcrossStride;
  return distance(problem[lead].stride[0]) < distance(column_stride);
}

}  // namespace

LayerPlan::LayerPlan(trueattn_pass pass, const trueattn_context* context, TensorReader::Data data)
    : backward_(pass == TRUEATTN_BACKWARD),
      has_data_(data == TensorReader::Data::kNeeded),
      callers_context_(context),
      reader_(data) {
  if (pass != TRUEATTN_FORWARD && pass != TRUEATTN_BACKWARD) {
    fail_value("pass is ", static_cast<int>(pass),
               "; expected TRUEATTN_FORWARD or TRUEATTN_BACKWARD");
  }
}

Tensor LayerPlan::main(const char* name, const trueattn_tensor* tensor, Access access) {
  const Tensor result = reader_.required(name, tensor, access);
  result.expect_type(kFloatTypes);
  if (result.rank >= kMaxRank) {
    fail_value(name, " has ", result.rank, " axes; expected at most ", kMaxRank - 1);
  }
  context_ = read_context(callers_context_, reader_.device());
  if (has_data_ || context_.prepare_only) workspace_ = Workspace(context_);
  return result;
}

Tensor LayerPlan::tensor(const char* name, const trueattn_tensor* tensor, TypeList types) {
  const Tensor result = reader_.required(name, tensor);
  result.expect_type(types);
  return result;
}

std::optional<Tensor> LayerPlan::tensor(const char* name, const trueattn_tensor* tensor, Need need,
                                        Access access, std::span<const i64> shape, TypeList types) {
  if (tensor == nullptr && need == Need::kOptional) return std::nullopt;
  const Tensor result = reader_.required(name, tensor, access);
  result.expect_type(types);
  result.expect_shape(shape);
  return result;
}

Tensor LayerPlan::like(const Tensor& model, const char* name, const trueattn_tensor* tensor,
                       Access access) {
  return this->tensor(name, tensor, Need::kRequired, access, model.shape(), {model.type}).value();
}

std::optional<Tensor> LayerPlan::row_stats(const trueattn_tensor* tensor, const Tensor& main,
                                           AxisSet rows) {
  std::vector<i64> shape = sizes_of(main, rows);
  shape.push_back(TRUEATTN_ROW_STATS);
  return this->tensor("row_stats", tensor, backward_ ? Need::kRequired : Need::kOptional,
                      backward_ ? Access::kRead : Access::kWrite, shape, {sum_type(main.type)});
}

Tensor LayerPlan::scratch(DType type, std::span<const i64> shape) {
  Tensor result{.name = "workspace",
                .data = nullptr,
                .type = type,
                .rank = static_cast<int>(shape.size()),
                .size = {},
                .stride = {}};
  i64 count = 1;
  for (int axis = result.rank - 1; axis >= 0; --axis) {
    result.size[axis] = shape[axis];
    result.stride[axis] = shape[axis] == 1 ? 0 : count;
    if (__builtin_mul_overflow(count, shape[axis], &count)) {
      fail_value("the workspace would have shape ", shape_text(shape), ", which is too large");
    }
  }
  result.data = size_of(type) == 8 ? static_cast<void*>(workspace_.take<u64>(count))
                                   : static_cast<void*>(workspace_.take<u32>(count));
  return result;
}

void LayerPlan::add_rows(RowProblem problem, const Tensor& main, AxisSet columns) {
  std::vector<Array*> arrays;
  for (Array& array : problem.arrays) {
    if (array.present) arrays.push_back(&array);
  }
  AxisMerger merger(main, arrays);
  problem.type = main.type;
  problem.rows = merger.merge(~columns);
  problem.columns = merger.merge(columns);
  if (problem.rows.count == 0) return;
  problem.across = goes_across(problem);
  cut(problem);
  steps_.emplace_back(problem);
}

void LayerPlan::add_product(ProductProblem problem) {
  if (problem.rows == 0 || problem.columns == 0) return;
  backend().reserve_product(problem, context_, workspace_);
  steps_.emplace_back(problem);
}

void LayerPlan::cut(RowProblem& problem) {
  const Cuts cuts = backend().cut_rows(problem);
  problem.chunk_length = cuts.chunk_length;
  problem.chunks = std::max<i64>(ceil_div(problem.columns.count, cuts.chunk_length), 1);
  problem.chunks_per_part =
      std::max(cuts.least_chunks_per_part,
               problem.summarizes ? ceil_div(problem.chunks, kMaxSummarizedParts) : 1);
  problem.parts = ceil_div(problem.chunks, problem.chunks_per_part);
  if (!is_split(problem)) return;

  const std::array<i64, 2> shape{(problem.parts + 1) * kMaxSummaryFields, problem.rows.count};
  Array& partials = problem.arrays[kPartials];
  partials = spread(scratch(sum_type(problem.type), shape), 0);
  i64 stride = 1;
  for (int axis = 0; axis < problem.rows.rank; ++axis) {
    partials.stride[axis] = stride;
    stride *= problem.rows.size[axis];
  }
}

void LayerPlan::check_class_indices() const {
  for (const auto& step : steps_) {
    const auto& p = std::get<RowProblem>(step);
    for (i64 row = 0; p.has(kIndices) && row < p.rows.count; ++row) {
      if (class_of(p, row) != kInvalidClass) continue;
      const CrossEntropyOptions& options = p.cross_entropy;
      fail_value("indices holds ",
                 load_integer(p[kIndices].data, p[kIndices].type, p.row_offset(kIndices, row)),
                 "; expected a class from ", options.first_index, " to ",
                 options.first_index + p.columns.count - 1,
                 options.ignores ? concat(", or ignore_index, ", options.ignore_index) : "");
    }
  }
}

const Backend& LayerPlan::backend() const {
  return context_.device.type == TRUEATTN_CUDA ? cuda_backend() : cpu_backend();
}

void LayerPlan::run() const {
  if (!context_.has_work()) return;
  workspace_.check_fits();
  for (const auto& step : steps_) std::visit([&](const auto& problem) { run(problem); }, step);
  const bool on_gpu = context_.device.type == TRUEATTN_CUDA;
  count_call(on_gpu ? KernelFamily::kCudaLayers : KernelFamily::kCpuLayers, context_);
}

void LayerPlan::run(const RowProblem& problem) const {
  const auto run_phase = [&](Phase phase) { backend().run_rows(problem, phase, context_); };
  if (!is_split(problem)) return run_phase(Phase::kWhole);
  run_phase(Phase::kSummarize);
  run_phase(Phase::kMerge);
  if (problem.applies) run_phase(Phase::kApply);
}

AxisSet other_axes(const Tensor& main, AxisSet axes) {
  if ((axes & ~first_axes(main.rank)) != 0) {
    fail_value("axes is ", axes, "; expected a mask of the ", main.rank, " axes of ", main.name,
               ", which has shape ", shape_text(main.shape()));
  }
  return ~axes & first_axes(main.rank);
}

void check_flags(u64 flags, u64 known) {
  if ((flags & ~known) != 0) fail_value("flags is ", flags, "; expected only bits of ", known);
}

void check_fraction(const char* name, double value) {
  if (!(value >= 0 && value <= 1)) fail_value(name, " is ", value, "; expected a number in [0, 1]");
}

}  // namespace trueattn::layers
