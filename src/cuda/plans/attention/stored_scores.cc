#include "cuda/plans/attention/stored_scores.h"

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/plans/attention/d_q_accumulator.h"
#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/sums.h"

namespace trueattn::cuda {
namespace {

constexpr const char* kKernelFile = "cuda/kernels/attention/helpers/stored_scores.cuh";

// Whether d_bias, if its address is aligned, can be the stored dS itself.
bool is_laid_out_as_scores(const Operand& d_bias, const Problem& p) {
  return d_bias.present && d_bias.type == p.q.type && has_vector_strides(d_bias) &&
         p.kv_len % piece_elements(d_bias.type) == 0 &&
         score_extents(p).stored_by(d_bias).count() == score_extents(p).count();
}

bool may_hide_tiles(const Problem& p) {
  return p.window_left != kUnbounded || p.window_right != kUnbounded || p.q_lengths.present ||
         p.kv_lengths.present || p.q_segment_ids.present || p.mask.present || p.packed ||
         p.functions.compiled.masks;
}

Operand from_slab_on(Operand scores, const Slab& slab) {
  if (scores.present)
    scores.data = scores.address(slab.first_entry, slab.first_head, 0, slab.first_key);
  return scores;
}

WorkOrder query_tile_order(const BackwardArguments& a, const DeviceProperties& device) {
  const Problem& p = a.problem;
  const int queries = a.summaries.tile.queries;
  const TileGrid tiles{a.slab.batch, queries, static_cast<int>(ceil_div(p.q_len, queries)),
                       Packing::kNone};
  return work_order(p, tiles, a.slab.heads, i64{a.slab.keys} * p.dim * size_of(p.q.type),
                    device.l2_bytes);
}

}  // namespace

StoredScores::StoredScores(const Problem& p, const Derivatives& derivatives,
                           const BackwardKernel& kernel, const DeviceProperties& device,
                           i64 scratch_bytes, Workspace& workspace)
    : slabs_(p) {
  const Gradients& gradients = *derivatives.gradients;
  if (!sums_d_logits(p, gradients) && (!gradients.d_q.present || kernel.makes_d_q())) return;
  const DType real = sum_type(p.q.type);
  const bool keeps_scores = p.functions.compiled.keeps_scores;
  const bool keeps_weights = derivatives.order() > 0 && p.functions.compiled.has_shares;
  scratch_bytes /= 1 + (keeps_scores ? size_of(real) / size_of(p.q.type) : 0) +
                   (keeps_weights ? ShareWeight::kCount : 0);
  const Operand& d_bias = gradients.d_bias;
  const Slabs::Blocks blocks{kernel.heads_per_block(), kernel.tile().keys, device.multiprocessors};

  // The workspace's size cannot know of a misaligned address, so that case gets a small scratch.
  const bool direct_layout = !keeps_scores && !keeps_weights && is_laid_out_as_scores(d_bias, p);
  const Slabs through_scratch(p, d_bias, blocks,
                              direct_layout ? scratch_bytes / 64 : scratch_bytes);
  const Slab largest = through_scratch.at(0);
  const Extents of_slab{largest.batch, {largest.heads, p.q_len, largest.keys}};
  d_scores_ = take_array(workspace, p.q.type, of_slab, piece_elements(p.q.type));
  if (keeps_scores) scores_ = take_array(workspace, real, of_slab);
  for (Operand& weights : share_weights_) {
    if (keeps_weights) weights = take_array(workspace, p.q.type, of_slab, piece_elements(p.q.type));
  }
  if (direct_layout && reads_by_vector(d_bias)) {
    d_scores_ = d_bias;
  } else {
    slabs_ = through_scratch;
    sums_d_bias_ = d_bias.present;
  }
  if (d_bias.present && !ends_sum(largest, d_bias, p)) {
    const Extents extents = score_extents(p).stored_by(d_bias);
    partial_d_bias_ =
        take_array(workspace, real, extents, extents.size[2] == 1 ? 1 : piece_elements(real));
  }
  if (gradients.d_q.present && !kernel.makes_d_q()) {
    constexpr int kMostColumns = 128;
    d_q_slices_ = static_cast<int>(ceil_div(p.dim, kMostColumns));
    d_q_slice_columns_ = static_cast<int>(round_up(ceil_div(p.dim, d_q_slices_), 32));
    if (largest.keys < p.kv_len) {
      d_q_accumulator_ = take_d_q_accumulator(workspace, p, kernel.tile().queries,
                                              d_q_slice_columns_, d_q_slices_);
    }
  }
}

void StoredScores::consume(const Stream& stream, const BackwardArguments& arguments,
                           const Functions& functions) const {
  if (d_q_slices_ > 0) make_d_q(stream, arguments);
  const bool keeps_weights = share_weights_[0].present;
  const std::span<const Operand> weights =
      keeps_weights ? std::span<const Operand>(share_weights_) : std::span(&d_scores_, 1);
  if (may_hide_tiles(arguments.problem)) {
    if (arguments.gradients.d_bias.present && (keeps_weights || !functions.sums_pairs()))
      zero_hidden(stream, arguments, d_scores_);
    for (const Operand& scores : weights) {
      if (functions.sums_pairs()) zero_hidden(stream, arguments, scores);
    }
  }
  if (d_scores_.present && arguments.problem.has_functions())
    functions.consume(stream, {arguments, query_tile_order(arguments, stream.device()), 1, {}},
                      weights);
  if (sums_d_bias_) sum_d_bias(stream, arguments);
}

void StoredScores::zero_hidden(const Stream& stream, BackwardArguments arguments,
                               const Operand& scores) const {
  arguments.d_scores = scores;
  Kernel kernel(kKernelFile, "zero_hidden_scores", kHelperThreads, 4);
  kernel.set({{"kType", arguments.problem.q.type}, {"kPacked", arguments.problem.packed}});
  const WorkOrder order = query_tile_order(arguments, stream.device());
  stream.launch(kernel, {order.count()}, 0, StoredScoresParameters{arguments, order, 1, {}});
}

void StoredScores::make_d_q(const Stream& stream, const BackwardArguments& arguments) const {
  constexpr int kThreads = 128;
  constexpr int kStages = 2;
  const Problem& p = arguments.problem;
  const TileShape tile = arguments.summaries.tile;
  Kernel kernel(kKernelFile, "d_q_from_scores", kThreads, 2);
  kernel.set(
      {{"kType", p.q.type},
       {"kPacked", p.packed},
       {"kQueries", tile.queries},
       {"kKeys", tile.keys},
       {"kDim", d_q_slice_columns_},
       {"kVectors", reads_by_vector(p.k) && writes_by_vector(arguments.gradients.d_q, p.dim)}});
  const WorkOrder order = query_tile_order(arguments, stream.device());
  stream.launch(kernel, {order.count() * d_q_slices_},
                kStages * tile.keys * (tile.queries + d_q_slice_columns_) * size_of(p.q.type),
                StoredScoresParameters{arguments, order, d_q_slices_, d_q_accumulator_});
}

void StoredScores::sum_d_bias(const Stream& stream, const BackwardArguments& arguments) const {
  const Slab& slab = arguments.slab;
  const Operand& d_bias = arguments.gradients.d_bias;
  sum_into(stream, from_slab_on(d_bias, slab), d_scores_,
           {slab.batch, {slab.heads, arguments.problem.q_len, slab.keys}},
           {from_slab_on(partial_d_bias_, slab), starts_sum(slab, d_bias),
            ends_sum(slab, d_bias, arguments.problem)});
}

}  // namespace trueattn::cuda
