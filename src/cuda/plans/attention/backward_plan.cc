#include "cuda/plans/attention/backward_plan.h"

#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/sums.h"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {
namespace {

bool is_shared_by_blocks(const Operand& gradient, const Problem& p, int heads_per_block) {
  return gradient.present && (heads_per_block < p.group_size() ||
                              stored_batch(gradient, p.batch).count() < p.batch.count());
}

}  // namespace

BackwardPlan::BackwardPlan(const Problem& p, const Outputs& outputs, const Gradients& gradients,
                           std::unique_ptr<BackwardKernel> kernel, const DeviceProperties& device,
                           i64 scratch_limit, Workspace& workspace)
    : kernel_(std::move(kernel)), preparation_(p, *kernel_, scratch_limit, workspace) {
  arguments_.problem = preparation_.problem();
  arguments_.gradients = gradients;
  arguments_.scales = make_scales(p);
  arguments_.summaries = preparation_.summaries();
  plan_row_terms(outputs, workspace);
  // The row terms give the gradients of the softmax's operands. All others go through the scores.
  bool needs_scores = false;
  for_each_gradient(
      [&](const InputSpec& spec, const Operand& x) {
        needs_scores |= x.present && spec.role != Role::kSoftmax;
      },
      gradients);
  if (!needs_scores || p.kv_len == 0) return;
  plan_turns(workspace);
  kernel_->reserve(workspace);
  scores_.emplace(p, gradients, *kernel_, device, scratch_limit - preparation_.scratch_bytes(),
                  workspace);
  arguments_.d_scores = scores_->d_scores();
}

void BackwardPlan::plan_row_terms(const Outputs& outputs, Workspace& workspace) {
  const Problem& p = arguments_.problem;
  const Gradients& gradients = arguments_.gradients;
  const int queries = kernel_->tile().queries;
  const auto tiles = static_cast<int>(ceil_div(p.q_len, queries));
  const QueryInfoLayout layout = query_info_layout(p, queries, true);
  arguments_.query_info =
      take_array(workspace, DType::kBool, {p.batch, {p.heads, tiles, layout.bytes}});
  const Operand sink_terms = gradients.d_sinks.present ? take_array(workspace, sum_type(p.q.type),
                                                                    {p.batch, {p.heads, tiles, 1}})
                                                       : Operand{};
  Operand ranges{};
  if (!p.q_positions.present) {
    ranges = take_array(workspace, DType::kBool, sizeof(RangeSummary), {p.batch, {tiles, 1, 1}});
    arguments_.summaries.ranges = ranges;
  }
  row_terms_ = {p,          outputs, gradients.d_out, gradients.d_lse, arguments_.query_info,
                sink_terms, ranges,  layout,          queries,         tiles};
}

// The semaphores lie together, so that one fill clears them.
void BackwardPlan::plan_turns(Workspace& workspace) {
  const Problem& p = arguments_.problem;
  struct Shared {
    const Operand& gradient;
    KeyGradientSums& sums;
    int columns;
  };
  const Shared both[] = {{arguments_.gradients.d_k, arguments_.d_k_sums, p.dim},
                         {arguments_.gradients.d_v, arguments_.d_v_sums, p.v_dim}};
  for (const auto& [gradient, sums, columns] : both) {
    if (!is_shared_by_blocks(gradient, p, kernel_->heads_per_block())) continue;
    sums.sums = take_array(workspace, sum_type(p.q.type),
                           {stored_batch(gradient, p.batch), {p.kv_heads, p.kv_len, columns}}, 2);
  }
  const size_t before = workspace.bytes();
  arguments_.tickets = workspace.take<int>(1);
  for (const auto& [gradient, sums, columns] : both) {
    if (!sums.sums.present) continue;
    constexpr int kCell = KeyGradientSums::kCell;
    sums.semaphores =
        take_array(workspace, DType::kInt32,
                   {stored_batch(gradient, p.batch),
                    {p.kv_heads, ceil_div(p.kv_len, kCell), ceil_div(columns, kCell)}});
  }
  semaphore_bytes_ = workspace.bytes() - before;
}

void BackwardPlan::run(const Stream& stream) const {
  const Problem& p = arguments_.problem;
  const Gradients& gradients = arguments_.gradients;
  run_row_terms(stream);
  if (scores_) {
    preparation_.run(stream);
    run_main_kernel(stream);
  } else {
    for_each_gradient(
        [&](const InputSpec& spec, const Operand& x) {
          if (spec.role != Role::kSoftmax) fill_zeros(stream, x, extents_of(p, spec.axes));
        },
        gradients);
  }
}

void BackwardPlan::run_row_terms(const Stream& stream) const {
  const Problem& p = arguments_.problem;
  Kernel kernel("cuda/kernels/attention/helpers/row_terms.cuh", "row_terms", kHelperThreads, 3);
  kernel.set({{"kType", p.q.type}});
  stream.launch(kernel, {p.batch.count() * p.heads * row_terms_.query_tiles},
                (row_terms_.tile_queries + kHelperWarps) * size_of(sum_type(p.q.type)), row_terms_);
  if (!row_terms_.sink_terms.present) return;
  sum_into(stream, arguments_.gradients.d_sinks, row_terms_.sink_terms,
           {p.batch, {p.heads, row_terms_.query_tiles, 1}});
}

void BackwardPlan::run_main_kernel(const Stream& stream) const {
  BackwardArguments a = arguments_;
  const Problem& p = a.problem;
  const i64 row_bytes =
      i64{p.dim + p.v_dim} * size_of(p.q.type) + i64{p.dim} * size_of(sum_type(p.q.type));
  stream.fill_bytes(a.tickets, 0, semaphore_bytes_);
  kernel_->begin(stream);
  for (i64 number = 0; number < scores_->slabs().count(); ++number) {
    a.slab = scores_->slabs().at(number);
    a.order = work_order(p, a.slab, kernel_->heads_per_block(),
                         ceil_div(a.slab.keys, a.summaries.tile.keys), p.q_len * row_bytes,
                         stream.device().l2_bytes);
    kernel_->launch(stream, a);
    scores_->consume(stream, a);
  }
  kernel_->end(stream, a);
}

}  // namespace trueattn::cuda
