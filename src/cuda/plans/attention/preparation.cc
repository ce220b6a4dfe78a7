#include "cuda/plans/attention/preparation.h"

#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/sums.h"
#include "formulas/functions/indices.h"

namespace trueattn::cuda {

Preparation::Preparation(const Problem& p, const MainKernel& kernel, i64 scratch_limit,
                         Workspace& workspace) {
  parameters_.problem = p;
  TileSummaries& summaries = parameters_.summaries;
  summaries_.tile = summaries.tile = kernel.tile();
  if (p.kv_len == 0 || p.kv_tokens == 0) return;
  if (p.q_positions.present || p.q_segment_ids.present) {
    parameters_.query_tiles = tile_grid(p, "T", summaries.tile.queries);
    summaries.ranges = take_tiles<RangeSummary>(workspace, parameters_.query_tiles);
  }
  if (p.q_segment_ids.present) plan_segments(workspace);
  if (p.mask.present) plan_mask(scratch_limit, workspace);
  summaries_ = summaries;
  if (p.functions.compiled.masks) plan_mask_function(scratch_limit, workspace);

  // A bias that is the same for many keys has no contiguous rows at its own shape.
  const bool has_rows = p.bias.stride[2] != 0 || p.kv_len == 1;
  if (p.bias.present && kernel.copies_bias_tiles() && has_rows && !has_vector_strides(p.bias)) {
    unaligned_bias_ = p.bias;
    parameters_.problem.bias = take_array(
        workspace, p.bias.type, score_extents(p).stored_by(p.bias), piece_elements(p.bias.type));
  }
}

void Preparation::plan_segments(Workspace& workspace) {
  TileSummaries& summaries = parameters_.summaries;
  parameters_.key_tiles = tile_grid(problem(), "S", summaries.tile.keys);
  summaries.q_segments = take_tiles<SegmentSummary>(workspace, parameters_.query_tiles);
  summaries.kv_segments = take_tiles<SegmentSummary>(workspace, parameters_.key_tiles);
  const size_t before = workspace.bytes();
  parameters_.segment_table =
      take_operand(workspace, problem(), "S", DType::kBool, 2 * sizeof(SegmentSlot));
  summaries.query_tiles = take_tiles<GrowingRange>(workspace, parameters_.key_tiles);
  cleared_bytes_ = workspace.bytes() - before;
}

void Preparation::plan_mask(i64 scratch_limit, Workspace& workspace) {
  const Problem& p = problem();
  TileSummaries& summaries = parameters_.summaries;
  const auto [batch, size] = score_extents(p).stored_by(p.mask);
  const auto [heads, rows, keys] = size;
  const i64 query_tiles = ceil_div(rows, summaries.tile.queries);
  const i64 key_tiles = ceil_div(keys, summaries.tile.keys);
  parameters_.mask = {batch, static_cast<int>(heads), static_cast<int>(query_tiles),
                      static_cast<int>(key_tiles)};
  summaries.mask_kinds =
      take_array(workspace, DType::kBool, {batch, {heads, query_tiles, key_tiles}});
  const i64 words = keys == 1 ? 1 : key_tiles * summaries.tile.keys / 32;
  const i64 bytes = batch.count() * heads * rows * words * size_of(DType::kUInt32);
  if (bytes > scratch_limit / 2) return;
  summaries.mask_bits = take_array(workspace, DType::kUInt32, {batch, {heads, rows, words}});
  scratch_bytes_ = bytes;
}

void Preparation::plan_mask_function(i64 scratch_limit, Workspace& workspace) {
  const Problem& p = problem();
  const TileShape tile = summaries_.tile;
  const Operand& dense = summaries_.mask_kinds;
  const int axes = p.functions.compiled.mask_axes;
  const bool by_entry =
      p.packed || (axes & functions::kEntry) != 0 || stored_batch(dense, p.batch).count() > 1;
  TileGrid rows = tile_grid(p, "T", tile.queries);
  if (!by_entry) rows.batch = {{1, 1, 1, 1}};
  const int heads = (axes & functions::kHead) != 0 || dense.stride[0] != 0 ? p.heads : 1;
  const auto key_tiles = static_cast<int>(ceil_div(p.kv_len, tile.keys));
  Extents extents{rows.batch, {heads, rows.slots, key_tiles}};
  // Otherwise one kind says that every tile is partial.
  const bool fits = extents.count() <= greater<i64>(scratch_limit / 4, p.kv_len);
  if (!fits) extents = {{{1, 1, 1, 1}}, {1, 1, 1}};
  Operand kinds = take_array(workspace, DType::kBool, extents);
  kinds.packing = rows.packing;
  scratch_bytes_ += lesser(extents.count(), scratch_limit / 4);
  const bool ranges_differ =
      p.q_offsets.present || p.q_positions.present || p.q_lengths.present || p.kv_lengths.present;
  of_function_ = {
      p, tile, kinds, dense, rows, heads, fits ? key_tiles : 0, by_entry || !ranges_differ};
  summaries_.mask_kinds = kinds;
}

void Preparation::run(const Stream& stream) const {
  const Problem& p = problem();
  if (unaligned_bias_.present) {
    sum_into(stream, p.bias, unaligned_bias_, score_extents(p).stored_by(unaligned_bias_));
  } else if (p.bias.present) {
    prepare_copy(stream, p.bias.type);
  }
  summarize(stream);
  if (of_function_.kinds.present) classify(stream);
}

void Preparation::classify(const Stream& stream) const {
  const ClassifyParameters& in = of_function_;
  if (in.key_tiles == 0)
    return stream.fill_bytes(in.kinds.data, static_cast<u8>(TileKind::kPartial), 1);
  Kernel kernel("cuda/kernels/attention/helpers/function_arrays.cuh", "classify_tiles",
                kHelperThreads, 2);
  kernel.set({{"kType", in.problem.q.type}}).define(in.problem.functions.compiled.source);
  stream.launch(kernel, {ceil_div(in.query_tiles.count() * in.heads * in.key_tiles, kHelperWarps)},
                0, in);
}

void Preparation::summarize(const Stream& stream) const {
  const i64 key_tiles = parameters_.key_tiles.count();
  if (key_tiles > 0) {
    stream.fill_bytes(parameters_.segment_table.data, 0, cleared_bytes_);
    stream.launch(Kernel("cuda/kernels/attention/helpers/segment_table.cuh", "index_segments",
                         kHelperThreads, 4),
                  {ceil_div(key_tiles, kHelperWarps)}, 0, parameters_);
  }
  const i64 warps = parameters_.query_tiles.count() + key_tiles + parameters_.mask.count();
  if (warps == 0) return;
  stream.launch(
      Kernel("cuda/kernels/attention/helpers/summarize.cuh", "summarize_tiles", kHelperThreads, 4),
      {ceil_div(warps, kHelperWarps)}, 0, parameters_);
}

}  // namespace trueattn::cuda
