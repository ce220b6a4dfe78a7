#include "cuda/plans/attention/d_q_accumulator.h"

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/plans/attention/layouts.h"
#include "cuda/plans/attention/options.h"

namespace trueattn::cuda {
namespace {

i64 flat_heads(const Problem& p) { return extents_of(p, "T").batch.count() * p.heads; }

i64 semaphores(const Problem& p, const DqAccumulator& sums) {
  return flat_heads(p) * sums.column_blocks * sums.row_blocks;
}

}  // namespace

DqAccumulator take_d_q_accumulator(Workspace& workspace, const Problem& p, int block_rows,
                                   int block_columns, int column_blocks) {
  const TileGrid strips = tile_grid(p, "T", DqAccumulator::kStrip);
  DqAccumulator sums{};
  sums.rows = block_rows;
  sums.columns = block_columns;
  sums.row_blocks = tile_grid(p, "T", block_rows).slots;
  sums.column_blocks = column_blocks;
  sums.strips = strips.slots;
  const i64 strip_bytes = i64{DqAccumulator::kStrip} * block_columns * size_of(sum_type(p.q.type));
  sums.values = take_array(workspace, DType::kBool, static_cast<int>(strip_bytes),
                           {strips.batch, {p.heads, column_blocks, sums.strips}})
                    .data;
  sums.semaphores = workspace.take<int>(semaphores(p, sums));
  return sums;
}

void clear_d_q_accumulator(const Stream& stream, const Problem& p, const DqAccumulator& sums) {
  stream.fill_bytes(sums.semaphores, 0, semaphores(p, sums) * sizeof(int));
}

void finish_d_q(const Stream& stream, const Problem& p, const DqAccumulator& sums,
                const Operand& d_q) {
  Kernel kernel("cuda/kernels/attention/d_q_accumulator.cuh", "finish_d_q", kHelperThreads, 4);
  kernel.set({{"kType", p.q.type}, {"kVectors", writes_by_vector(d_q, p.dim)}});
  stream.launch(kernel, {ceil_div(flat_heads(p) * sums.strips, kHelperWarps)}, 0,
                FinishDqParameters{p, d_q, sums, tile_grid(p, "T", DqAccumulator::kStrip)});
}

}  // namespace trueattn::cuda
