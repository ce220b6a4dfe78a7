// Launch plans of the layers.
#include <algorithm>
#include <bit>
#include <cstdint>

#include "cuda/kernels/layers/launch.h"
#include "cuda/runtime/stream.h"
#include "layers/backend.h"

namespace trueattn::layers {
namespace {

using cuda::kLayerThreads;
using cuda::kPack;

constexpr int kResidentBlocks = 2;
constexpr i64 kWarpRows = 32;

int power_of_two_for(i64 count, i64 most) {
  return static_cast<int>(std::bit_ceil(static_cast<u64>(clamped<i64>(count, 1, most))));
}

// Across rows, a warp's loads are coalesced only if it takes as many neighbouring rows as it can.
int team_size(const RowProblem& p) {
  const i64 rows = p.is_row_invariant() ? kWarpRows : p.rows.count;
  const int block_rows = p.across ? power_of_two_for(rows, kWarpRows) : 1;
  return power_of_two_for(ceil_div(p.columns.count, cuda::tile_slots(p.type)),
                          kLayerThreads / block_rows);
}

Cuts cut_rows(RowProblem& p) {
  const int chunk_length = team_size(p) * cuda::tile_slots(p.type);
  if (!p.summarizes) return {chunk_length, 1};
  return {chunk_length, p.across ? 4 : 16};
}

bool has_aligned_packs(const RowProblem& p, const Array& array) {
  if (!array.present || array.type != p.type) return false;
  if (reinterpret_cast<uintptr_t>(array.data) % 16 != 0 || array.field_stride != 0) return false;
  for (int axis = 0; axis < p.rows.rank + p.columns.rank; ++axis) {
    const i64 stride = array.stride[axis];
    if (axis == p.rows.rank ? stride != 1 : stride * size_of(p.type) % 16 != 0) return false;
  }
  return true;
}

void run_rows(const RowProblem& p, Phase phase, const Context& context) {
  const int team = team_size(p);
  const int block_rows = kLayerThreads / team;
  cuda::RowLaunch launch{
      .problem = p,
      .phase = phase,
      .team_shift = std::countr_zero(static_cast<u32>(team)),
      .member_shift = p.across ? std::countr_zero(static_cast<u32>(block_rows)) : 0,
      .packs = !p.across && p.columns.size[0] % kPack == 0,
      .packed_roles = 0,
      .row_blocks = ceil_div(p.rows.count, block_rows)};
  for (int role = 0; launch.packs && role < kRoleCount; ++role) {
    if (has_aligned_packs(p, p.arrays[role])) launch.packed_roles |= 1U << role;
  }
  cuda::Stream(context).launch(
      cuda::Kernel("cuda/kernels/layers/rows.cuh", "layer_rows", kLayerThreads, kResidentBlocks)
          .set({{"kProgram", static_cast<int>(p.program)}, {"kType", p.type}}),
      {launch.row_blocks * (phase == Phase::kMerge ? 1 : p.parts)},
      cuda::kMaxReduced * kLayerThreads * size_of(sum_type(p.type)), launch);
}

void run_pool(const PoolProblem& p, const Context& context) {
  const cuda::PoolLaunch launch{
      .problem = p,
      .elements = p.planes.count * p.extent(p.z) * p.extent(p.y) * p.extent(p.x),
      .inner_planes = p.planes_are_inner ? p.planes.size[0] : 1};
  cuda::Stream(context).launch(
      cuda::Kernel("cuda/kernels/layers/pool.cuh", "layer_pool", kLayerThreads, kResidentBlocks)
          .set({{"kBackward", p.backward}, {"kType", p.type}}),
      {ceil_div(launch.elements, kLayerThreads)}, 0, launch);
}

struct ProductTile {
  int rows, columns, stages;
};

// Few rows are bound by memory, so they get more blocks, and more copies in flight.
constexpr ProductTile kFewRowsTile{16, 64, 6};
constexpr i64 kFewRows = 32;

ProductTile many_rows_tile(DType type) { return {64, type == DType::kFloat64 ? 64 : 128, 3}; }

cuda::Kernel product_kernel(const ProductProblem& p, ProductTile tile) {
  return cuda::Kernel("cuda/kernels/layers/product.cuh", "layer_product", cuda::kProductThreads,
                      kResidentBlocks)
      .set({{"kType", p.type},
            {"kRows", tile.rows},
            {"kColumns", tile.columns},
            {"kStages", tile.stages},
            {"kLeftKeepsLines", p.left.keeps_lines},
            {"kRightKeepsLines", p.right.keeps_lines}});
}

bool has_whole_pieces(const ProductProblem& p) {
  const auto is_whole = [&](i64 elements) { return elements * size_of(p.type) % 16 == 0; };
  const Lines& result = p.result;
  return result.step == 1 && reinterpret_cast<uintptr_t>(result.data) % 16 == 0 &&
         is_whole(p.columns) &&
         std::all_of(result.stride, result.stride + result.axes.rank, is_whole);
}

void reserve_product(ProductProblem& /*p*/, const Context& /*context*/, Workspace& /*workspace*/) {}

void run_product(const ProductProblem& p, const Context& context) {
  // The few rows of a transposed tile would be narrower than a panel of shared memory.
  const bool few = p.rows <= kFewRows && p.left.keeps_lines;
  const ProductTile tile = few ? kFewRowsTile : many_rows_tile(p.type);
  const i64 row_blocks = ceil_div(p.rows, tile.rows);
  const cuda::Stream stream(context);
  if (p.left.keeps_lines) {
    stream.prepare<cuda::ProductLaunch>(
        product_kernel(p, few ? many_rows_tile(p.type) : kFewRowsTile));
  }
  stream.launch(product_kernel(p, tile), {row_blocks * ceil_div(p.columns, tile.columns)},
                tile.stages * (tile.rows + tile.columns) * cuda::kProductStepBytes,
                cuda::ProductLaunch{p, static_cast<u32>(row_blocks), has_whole_pieces(p)});
}

}  // namespace

const Backend& cuda_backend() {
  static constexpr Backend kBackend{cut_rows, run_rows, run_pool, reserve_product, run_product};
  return kBackend;
}

}  // namespace trueattn::layers
