#include "cuda/plans/attention/preparation.h"

#include "cuda/plans/attention/sums.h"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {
namespace {

SummaryExtents summary_extents(const BatchShape& batch, i64 heads, i64 query_tiles, i64 key_tiles) {
  return {batch, static_cast<int>(heads), static_cast<int>(query_tiles),
          static_cast<int>(key_tiles), batch.count() * heads * query_tiles * key_tiles};
}

// An array of one T for each tile of a single axis.
template <class T>
Operand take_summaries(Workspace& workspace, const SummaryExtents& extents) {
  return take_array(workspace, DType::kBool, sizeof(T),
                    {extents.batch, {i64{extents.query_tiles} * extents.key_tiles, 1, 1}});
}

}  // namespace

Preparation::Preparation(const Problem& p, const MainKernel& kernel, i64 scratch_limit,
                         Workspace& workspace) {
  parameters_.problem = p;
  TileSummaries& summaries = parameters_.summaries;
  summaries.tile = kernel.tile();
  if (p.kv_len == 0) return;
  const i64 query_tiles = ceil_div(p.q_len, summaries.tile.queries);
  const i64 key_tiles = ceil_div(p.kv_len, summaries.tile.keys);
  if (p.q_positions.present) {
    parameters_.ranges = summary_extents(p.batch, 1, query_tiles, 1);
    summaries.ranges = take_summaries<RangeSummary>(workspace, parameters_.ranges);
  }
  if (p.q_segment_ids.present) {
    parameters_.q_segments =
        summary_extents(stored_batch(p.q_segment_ids, p.batch), 1, query_tiles, 1);
    parameters_.kv_segments =
        summary_extents(stored_batch(p.kv_segment_ids, p.batch), 1, 1, key_tiles);
    summaries.q_segments = take_summaries<SegmentSummary>(workspace, parameters_.q_segments);
    summaries.kv_segments = take_summaries<SegmentSummary>(workspace, parameters_.kv_segments);
  }
  if (p.mask.present) plan_mask(scratch_limit, workspace);

  // A bias that is the same for many keys has no contiguous rows at its own shape.
  const bool has_rows = p.bias.stride[2] != 0 || p.kv_len == 1;
  if (p.bias.present && kernel.copies_bias_tiles() && has_rows && !has_vector_strides(p.bias)) {
    unaligned_bias_ = p.bias;
    parameters_.problem.bias = take_array(
        workspace, p.bias.type, score_extents(p).stored_by(p.bias), piece_elements(p.bias.type));
  }
}

void Preparation::plan_mask(i64 scratch_limit, Workspace& workspace) {
  const Problem& p = problem();
  TileSummaries& summaries = parameters_.summaries;
  const auto [batch, size] = score_extents(p).stored_by(p.mask);
  const auto [heads, rows, keys] = size;
  const i64 query_tiles = ceil_div(rows, summaries.tile.queries);
  const i64 key_tiles = ceil_div(keys, summaries.tile.keys);
  parameters_.mask = summary_extents(batch, heads, query_tiles, key_tiles);
  summaries.mask_kinds =
      take_array(workspace, DType::kBool, {batch, {heads, query_tiles, key_tiles}});
  const i64 words = keys == 1 ? 1 : key_tiles * summaries.tile.keys / 32;
  const i64 bytes = batch.count() * heads * rows * words * size_of(DType::kUInt32);
  if (bytes > scratch_limit / 2) return;
  summaries.mask_bits = take_array(workspace, DType::kUInt32, {batch, {heads, rows, words}});
  scratch_bytes_ = bytes;
}

void Preparation::run(const Stream& stream) const {
  const Problem& p = problem();
  if (unaligned_bias_.present) {
    sum_into(stream, p.bias, unaligned_bias_, score_extents(p).stored_by(unaligned_bias_));
  } else if (p.bias.present) {
    prepare_copy(stream, p.bias.type);
  }
  const i64 warps = parameters_.ranges.count + parameters_.q_segments.count +
                    parameters_.kv_segments.count + parameters_.mask.count;
  if (warps == 0) return;
  stream.launch(
      Kernel("cuda/kernels/attention/helpers/summarize.cuh", "summarize_tiles", kHelperThreads, 4),
      {ceil_div(warps, kHelperWarps)}, 0, parameters_);
}

}  // namespace trueattn::cuda
