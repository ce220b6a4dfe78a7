#include "cuda/plans/attention/backward_plan.h"

#include <algorithm>

#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/sums.h"
#include "formulas/attention/visibility.h"
#include "formulas/functions/exact_sum.h"

namespace trueattn::cuda {
namespace {

bool is_shared_by_blocks(const Operand& gradient, const Problem& p, int heads_per_block) {
  return gradient.present && (heads_per_block < p.group_size() ||
                              stored_batch(gradient, p.batch).count() < p.batch.count());
}

}  // namespace

BackwardPlan::BackwardPlan(const Functions& functions, const Outputs& outputs,
                           const Derivatives& derivatives, std::unique_ptr<BackwardKernel> kernel,
                           const DeviceProperties& device, i64 scratch_limit, Workspace& workspace)
    : functions_(functions),
      kernel_(std::move(kernel)),
      preparation_(functions.problem(), *kernel_, scratch_limit, workspace) {
  const Problem& p = functions.problem();
  const Gradients& gradients = *derivatives.gradients;
  const DType real = sum_type(p.q.type);
  if (derivatives.order() > 0)
    tangents_ = {
        derivatives.directions[0], take_operand(workspace, p, "HT", real, size_of(real)), {}};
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
  if (!needs_scores || p.kv_len == 0 || p.kv_tokens == 0) return;
  plan_turns(workspace);
  kernel_->reserve(workspace);
  scores_.emplace(p, derivatives, *kernel_, device, scratch_limit - preparation_.scratch_bytes(),
                  workspace);
  arguments_.d_scores = scores_->d_scores();
  arguments_.scores = scores_->scores();
  if (tangents_) std::ranges::copy(scores_->share_weights(), tangents_->share_weights);
  if (gradients.d_alibi_slopes.present)
    arguments_.d_slope_sums = take_array(workspace, real, exact_sum_bytes(real), d_slope_extents());
}

Extents BackwardPlan::d_slope_extents() const {
  return extents_of(arguments_.problem, "h").stored_by(arguments_.gradients.d_alibi_slopes);
}

void BackwardPlan::plan_row_terms(const Outputs& outputs, Workspace& workspace) {
  const Problem& p = arguments_.problem;
  const Gradients& gradients = arguments_.gradients;
  const int queries = kernel_->tile().queries;
  const TileGrid tiles = tile_grid(p, "T", queries);
  const QueryInfoLayout layout = query_info_layout(p, queries, true);
  arguments_.query_info =
      take_array(workspace, DType::kBool, {tiles.batch, {p.heads, tiles.slots, layout.bytes}});
  row_terms_ = {
      p,      outputs, gradients.d_out, gradients.d_lse, arguments_.query_info, {}, {}, {},
      layout, tiles};
  const DType real = sum_type(p.q.type);
  if (gradients.d_sinks.present) {
    row_terms_.sink_terms = take_array(workspace, real, {tiles.batch, {p.heads, tiles.slots, 1}});
    if (p.packed) row_terms_.sequence_sink_terms = take_array(workspace, real, extents_of(p, "h"));
  }
  if (!arguments_.summaries.ranges.present)
    arguments_.summaries.ranges = row_terms_.ranges = take_tiles<RangeSummary>(workspace, tiles);
}

// The semaphores lie together, so that one fill clears them.
void BackwardPlan::plan_turns(Workspace& workspace) {
  const Problem& p = arguments_.problem;
  constexpr int kCell = KeyGradientSums::kCell;
  const TileGrid cells = tile_grid(p, "S", kCell);
  struct Shared {
    const Operand& gradient;
    KeyGradientSums& sums;
    int columns;
  };
  const Shared both[] = {{arguments_.gradients.d_k, arguments_.d_k_sums, p.dim},
                         {arguments_.gradients.d_v, arguments_.d_v_sums, p.v_dim}};
  for (const auto& [gradient, sums, columns] : both) {
    if (!is_shared_by_blocks(gradient, p, kernel_->heads_per_block())) continue;
    sums.sums =
        take_array(workspace, sum_type(p.q.type),
                   {stored_batch(gradient, cells.batch), {p.kv_heads, p.kv_tokens, columns}}, 2);
    set_packing(sums.sums, p, "GS");
  }
  const size_t before = workspace.bytes();
  arguments_.tickets = workspace.take<int>(1);
  for (const auto& [gradient, sums, columns] : both) {
    if (!sums.sums.present) continue;
    sums.semaphores = take_array(
        workspace, DType::kInt32,
        {stored_batch(gradient, cells.batch), {p.kv_heads, cells.slots, ceil_div(columns, kCell)}});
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
    functions_.finish(stream);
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
  const auto kernel = [&](const char* entry) {
    Kernel result("cuda/kernels/attention/helpers/row_terms.cuh", entry, kHelperThreads, 3);
    result.set({{"kType", p.q.type}});
    return result;
  };
  const TileGrid& tiles = row_terms_.tiles;
  const Grid grid{tiles.count() * p.heads};
  const int shared_bytes = (2 * tiles.tile_size + kHelperWarps) * size_of(sum_type(p.q.type));
  if (tangents_) {
    stream.launch(kernel("row_tangents"), grid, shared_bytes,
                  RowTangentsParameters{row_terms_, tangents_->direction, tangents_->t_row_terms});
  } else {
    stream.launch(kernel("row_terms"), grid, shared_bytes, row_terms_);
  }
  const Operand& d_sinks = arguments_.gradients.d_sinks;
  if (row_terms_.sequence_sink_terms.present) {
    stream.launch(kernel("sum_sink_terms"), {ceil_div(p.batch.count() * p.heads, kHelperThreads)},
                  0, row_terms_);
    sum_into(stream, d_sinks, row_terms_.sequence_sink_terms, extents_of(p, "h"));
  } else if (row_terms_.sink_terms.present) {
    sum_into(stream, d_sinks, row_terms_.sink_terms, {p.batch, {p.heads, tiles.slots, 1}});
  }
}

void BackwardPlan::run_main_kernel(const Stream& stream) const {
  BackwardArguments a = arguments_;
  const Problem& p = a.problem;
  const i64 row_bytes =
      i64{p.dim + p.v_dim} * size_of(p.q.type) + i64{p.dim} * size_of(sum_type(p.q.type));
  stream.fill_bytes(a.tickets, 0, semaphore_bytes_);
  const Extents slopes = d_slope_extents();
  if (a.d_slope_sums.present)
    stream.fill_bytes(a.d_slope_sums.data, 0,
                      slopes.count() * exact_sum_bytes(a.d_slope_sums.type));
  kernel_->begin(stream);
  for (i64 number = 0; number < scores_->slabs().count(); ++number) {
    a.slab = scores_->slabs().at(number);
    // A stored dS has the shape of the padded batch, and so have its slabs.
    const int keys = a.summaries.tile.keys;
    a.key_tiles = a.d_scores.present
                      ? TileGrid{a.slab.batch, keys, static_cast<int>(ceil_div(a.slab.keys, keys)),
                                 Packing::kNone}
                      : tile_grid(p, "S", keys);
    a.order = work_order(p, a.key_tiles, a.slab.heads / kernel_->heads_per_block(),
                         p.q_len * row_bytes, stream.device().l2_bytes);
    tangents_ ? kernel_->launch_tangent(stream, a, *tangents_) : kernel_->launch(stream, a);
    scores_->consume(stream, a, functions_);
  }
  kernel_->end(stream, a);
  if (a.d_slope_sums.present) {
    round_exact_sums(stream, p.q.type,
                     {a.gradients.d_alibi_slopes, slopes.batch, slopes.size[0], 0, slopes.count(),
                      a.d_slope_sums.data, nullptr, 0, 0});
  }
}

}  // namespace trueattn::cuda
