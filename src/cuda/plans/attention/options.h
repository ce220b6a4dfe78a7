// What main kernels of every family are told about a problem's options.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/runtime/kernel.h"
#include "formulas/attention/score.h"

namespace trueattn::cuda {

// Sets the types, and which options exist. Causality, windows, positions, lengths and sinks compile
// nothing.
Kernel& set_options(Kernel& kernel, const Problem& p);

ScalesByType make_scales(const Problem& p);

// `statistics` for the backward pass.
QueryInfoLayout query_info_layout(const Problem& p, int queries, bool statistics);

// The whole problem as one slab.
Slab whole(const Problem& p);

// `unit_bytes` is what the tiles of one unit all read or add to.
WorkOrder work_order(const Problem& p, const Slab& slab, int heads_per_unit, i64 tiles,
                     i64 unit_bytes, int l2_bytes);

}  // namespace trueattn::cuda
