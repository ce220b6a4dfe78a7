// What main kernels of every family are told about a problem's options.
#pragma once

#include "attention/extents.h"
#include "cuda/kernels/attention/arguments.h"
#include "cuda/runtime/kernel.h"
#include "formulas/attention/score.h"

namespace trueattn::cuda {

// Sets the types, and which options exist. Causality, windows, positions, lengths and sinks compile
// nothing.
Kernel& set_options(Kernel& kernel, const Problem& p);

// Whether the gradient of the bias, or of a function's tables, is made from a stored dS.
inline bool sums_d_logits(const Problem& p, const Gradients& gradients) {
  return gradients.d_bias.present || p.functions.compiled.has_shares;
}

ScalesByType make_scales(const Problem& p);

// `statistics` for the backward pass.
QueryInfoLayout query_info_layout(const Problem& p, int queries, bool statistics);

// `axis` is "T" or "S".
TileGrid tile_grid(const Problem& p, const char* axis, int tile_size);

// An array of one T for each slot.
template <class T>
Operand take_tiles(Workspace& workspace, const TileGrid& grid) {
  return take_array(workspace, DType::kBool, sizeof(T), {grid.batch, {grid.slots, 1, 1}});
}

// Over a grid's batch and slots, for `units` runs of heads. `unit_bytes` is what the tiles of one
// unit all read or add to.
WorkOrder work_order(const Problem& p, const TileGrid& grid, int units, i64 unit_bytes,
                     int l2_bytes);

}  // namespace trueattn::cuda
