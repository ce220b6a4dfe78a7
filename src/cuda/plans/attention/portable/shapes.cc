#include "cuda/plans/attention/portable/shapes.h"

#include <bit>
#include <optional>
#include <span>

#include "base/error.h"
#include "cuda/plans/attention/options.h"
#include "cuda/runtime/tuning.h"

namespace trueattn::cuda {
namespace {

// Of a thread's 255 registers; operands and addresses need the rest.
constexpr int kMostAccumulatorRegisters = 192;
// Multiply-adds have more operands in flight than mma.sync.
constexpr int kMostScalarAccumulatorRegisters = 128;
constexpr int kColumnMultiple = 32;
constexpr int kMostSlices = kMaxHeadSize / kColumnMultiple;

constexpr const char* kForward = "portable_forward";

struct Tile {
  int queries, keys, warps, stages = 1;
};

// Best first. Warps with 32 rows use each operand that they load from shared memory twice.
constexpr Tile kForwardTiles[] = {
    {128, 128, 4}, {128, 64, 4}, {128, 64, 8}, {64, 64, 4}, {64, 32, 4}};
constexpr Tile kBackwardTiles[] = {{128, 128, 8, 2}, {64, 128, 8, 2}, {64, 128, 8, 1},
                                   {64, 64, 8, 2},   {64, 64, 8, 1},  {32, 32, 4, 2},
                                   {32, 32, 4, 1}};
// These passes hold two or three sets of tiles.
constexpr Tile kTangentTiles[] = {{64, 64, 4}, {64, 32, 4}, {32, 32, 2}};
constexpr Tile kBackwardTangentTiles[] = {{64, 64, 8}, {32, 32, 4}, {16, 32, 2}};

bool admit(const TileOverrides& overrides, const Tile& tile) {
  return overrides.admit({{"queries", tile.queries},
                          {"keys", tile.keys},
                          {"warps", tile.warps},
                          {"stages", tile.stages}});
}

int slice_columns(int columns, int slices) {
  return static_cast<int>(round_up(ceil_div(columns, slices), kColumnMultiple));
}

bool is_narrow(const Problem& p) { return size_of(p.q.type) == 2; }

SharedOptions shared_options(const Problem& p, bool decoding, int directions = 0) {
  return {size_of(p.q.type),
          p.bias.present ? size_of(p.bias.type) : 0,
          p.bias.present && (decoding || p.bias.stride[1] != 0),
          p.has_dropout(),
          score_terms(p).need_place(),
          p.q_segment_ids.present,
          directions};
}

bool fits_registers(const Problem& p, int accumulators, int warps) {
  const int registers = accumulators / (warps * 32) * size_of(sum_type(p.q.type)) / 4;
  return registers <= (is_narrow(p) ? kMostAccumulatorRegisters : kMostScalarAccumulatorRegisters);
}

// Of the tangent passes' shapes. Nothing is smaller, so it may spill.
bool is_least(const PortableShape& shape) {
  return shape.warps == 2 && shape.dim + shape.v_dim == 2 * kColumnMultiple;
}

PortableChoice describe(const Problem& p, Tile tile, int dim_slices, int v_slices,
                        const SharedOptions& options, bool backward) {
  const PortableShape shape{tile.queries,
                            tile.keys,
                            tile.warps,
                            slice_columns(p.dim, dim_slices),
                            slice_columns(p.v_dim, v_slices),
                            tile.stages};
  return {shape, options, dim_slices, v_slices, shared_layout(shape, options, backward).bytes};
}

int resident_blocks(const PortableChoice& choice, const DeviceProperties& device) {
  constexpr int kReservedBytes = 1024;
  if (choice.shared_bytes > device.shared_bytes_per_block) return 0;
  return device.shared_bytes_per_multiprocessor / (choice.shared_bytes + kReservedBytes);
}

// The first of `tiles` that fits with enough blocks on a multiprocessor to cover each other's
// waits, or else the first that fits at all.
std::optional<PortableChoice> fit_forward(const Problem& p, std::span<const Tile> tiles,
                                          bool decoding, bool folds_chunks, int dim_slices,
                                          int v_slices, const DeviceProperties& device) {
  const bool plain = is_narrow(p) && !p.bias.present && !p.has_dropout() && !p.mask.present &&
                     !score_terms(p).have_slope() && !p.has_functions();
  const TileOverrides overrides(kForward);
  std::optional<PortableChoice> fallback;
  for (const Tile& tile : tiles) {
    if (!decoding && !admit(overrides, tile)) continue;
    if (tile.keys > 64 && !plain && !overrides.of("keys")) continue;
    // Of the whole shape, only a tile's keys decide a row's bits.
    if (sums_by_chunk(p) && tile.keys != (is_narrow(p) ? 64 : 32)) continue;
    if (tile.queries > 64 && !is_narrow(p) && !decoding) continue;
    const PortableChoice choice =
        describe(p, tile, dim_slices, v_slices, shared_options(p, decoding), false);
    const int outputs = folds_chunks ? 2 : 1;  // A chunk's, and their sum.
    if (!fits_registers(p, tile.queries * (tile.keys + outputs * choice.shape.v_dim), tile.warps))
      continue;
    const int blocks = resident_blocks(choice, device);
    if (blocks * tile.warps >= 8 || blocks >= 4) return choice;
    if (blocks > 0 && !fallback) fallback = choice;
  }
  return fallback;
}

// Slices are rounded up, so the last ones may be empty.
PortableChoice with_needed_slices(const Problem& p, PortableChoice choice) {
  choice.dim_slices = static_cast<int>(ceil_div(p.dim, choice.shape.dim));
  choice.v_slices = static_cast<int>(ceil_div(p.v_dim, choice.shape.v_dim));
  return choice;
}

[[noreturn]] void fail_to_fit(const DeviceProperties& device) {
  fail(TRUEATTN_UNAVAILABLE, device.name, " has ", device.shared_bytes_per_block,
       " bytes of shared memory for a block; expected at least 99 KiB");
}

}  // namespace

PortableChoice choose_forward_shape(const Problem& p, bool decoding, bool folds_chunks,
                                    const DeviceProperties& device) {
  // One warp serves 16 of the heads that share a key head.
  const int warps =
      static_cast<int>(std::bit_ceil<u32>(lesser<i64>(ceil_div(p.group_size(), 16), 8)));
  const Tile decoding_tiles[] = {{16 * warps, 64, warps}, {16 * warps, 32, warps}};
  const std::span<const Tile> tiles =
      decoding ? std::span<const Tile>(decoding_tiles) : kForwardTiles;
  // Each slice of the values repeats the dot products, while slices of the keys only add waits.
  const int widest_values = is_narrow(p) ? 288 : 512 / size_of(p.q.type);
  for (auto v_slices = static_cast<int>(ceil_div(p.v_dim, widest_values)); v_slices <= kMostSlices;
       ++v_slices) {
    for (int dim_slices = 1; dim_slices <= kMostSlices; ++dim_slices) {
      if (const auto choice =
              fit_forward(p, tiles, decoding, folds_chunks, dim_slices, v_slices, device))
        return *choice;
    }
  }
  TileOverrides(kForward).fail_if_any();
  fail_to_fit(device);
}

PortableChoice choose_tangent_shape(const Problem& p, int directions,
                                    const DeviceProperties& device) {
  const int score_fragments = 1 + 2 * directions;
  for (int slices = 1; slices <= kMostSlices; ++slices) {
    for (const Tile& tile : kTangentTiles) {
      const PortableChoice choice =
          describe(p, tile, slices, slices, shared_options(p, false, directions), false);
      const int accumulators = tile.queries * (score_fragments * tile.keys + choice.shape.v_dim);
      if ((fits_registers(p, accumulators, tile.warps) || is_least(choice.shape)) &&
          resident_blocks(choice, device) > 0)
        return with_needed_slices(p, choice);
    }
  }
  fail_to_fit(device);
}

PortableChoice choose_backward_shape(const Problem& p, const Derivatives& derivatives,
                                     const DeviceProperties& device) {
  const bool is_tangent = derivatives.order() > 0;
  const TileOverrides overrides(is_tangent ? "portable_backward_tangent" : "portable_backward");
  const int score_fragments = is_tangent
                                  ? 5
                                  : 2 + (score_terms(p).have_slope() ? 1 : 0) +
                                        (derivatives.gradients->d_alibi_slopes.present ? 1 : 0);
  const auto tiles = is_tangent ? std::span<const Tile>(kBackwardTangentTiles) : kBackwardTiles;
  for (int slices = 1; slices <= kMostSlices; ++slices) {
    for (const Tile& tile : tiles) {
      if (!admit(overrides, tile)) continue;
      if ((tile.stages > 1 && slices > 1) || (tile.keys > 64 && !is_narrow(p))) continue;
      const PortableChoice choice =
          describe(p, tile, slices, slices, shared_options(p, false, derivatives.order()), true);
      const int columns = choice.shape.dim + choice.shape.v_dim;
      const int accumulators = tile.keys * (columns + score_fragments * tile.queries);
      if ((fits_registers(p, accumulators, tile.warps) || is_least(choice.shape)) &&
          resident_blocks(choice, device) > 0)
        return choice;
    }
  }
  overrides.fail_if_any();
  fail_to_fit(device);
}

Kernel portable_kernel(const char* file, const char* entry, const Problem& p,
                       const PortableChoice& choice) {
  const PortableShape& shape = choice.shape;
  Kernel kernel(file, entry, shape.warps * 32);
  set_options(kernel, p).set({{"kQueries", shape.queries},
                              {"kKeys", shape.keys},
                              {"kDim", shape.dim},
                              {"kVDim", shape.v_dim},
                              {"kDirections", choice.options.directions},
                              {"kStages", shape.stages},
                              {"kBiasByQuery", choice.options.bias_by_query}});
  return kernel;
}

}  // namespace trueattn::cuda
