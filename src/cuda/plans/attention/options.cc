#include "cuda/plans/attention/options.h"

#include <climits>

#include "base/error.h"
#include "cuda/runtime/tuning.h"

namespace trueattn::cuda {
namespace {

// The forward pass may take the maximum of the dot products themselves.
bool has_raw_scores(const Problem& p) {
  const bool ordinary_scale = p.scale > 1e-20 && p.scale < 1e20;
  return size_of(p.q.type) == 2 && ordinary_scale && score_terms(p).are_none();
}

template <class Real>
Scales<Real> rounded_scales(const Problem& p) {
  return {static_cast<Real>(p.scale), static_cast<Real>(inner_scale(p)),
          static_cast<Real>(p.softcap),
          static_cast<Real>(has_raw_scores(p) ? p.scale * kLog2E : kLog2E),
          static_cast<Real>(p.has_dropout() ? p.keep_scale : 1)};
}

bool entries_share_bias(const Problem& p, const BatchShape& batch) {
  if (!p.bias.present || p.bias.stride[0] == 0 || p.bias.stride[1] == 0) return false;
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (batch.size[axis] > 1 && p.bias.batch_stride[axis] == 0) return true;
  }
  return false;
}

}  // namespace

Kernel& set_options(Kernel& kernel, const Problem& p) {
  const ScoreTerms terms = score_terms(p);
  const FunctionList::Compiled& functions = p.functions.compiled;
  if (functions.source != nullptr) kernel.define(functions.source);
  return kernel.set({{"kType", p.q.type},
                     {"kPacked", p.packed},
                     {"kPaged", p.paged()},
                     {"kBias", p.bias.present},
                     {"kBiasType", p.bias.present ? p.bias.type : p.q.type},
                     {"kMask", p.mask.present},
                     {"kMaskByQuery", p.mask.present && p.mask.stride[1] != 0},
                     {"kMaskFunction", functions.masks},
                     {"kMaskKinds", p.mask.present || functions.masks},
                     {"kScoreFunction", functions.scores},
                     {"kKeepsScores", functions.keeps_scores},
                     {"kSegments", p.q_segment_ids.present},
                     {"kScoreTerms", terms.bits},
                     {"kHasSlope", terms.have_slope()},
                     {"kNeedsPlace", terms.need_place()},
                     {"kDropout", p.has_dropout()},
                     {"kRawScores", has_raw_scores(p)}});
}

ScalesByType make_scales(const Problem& p) {
  return {rounded_scales<float>(p), rounded_scales<double>(p)};
}

QueryInfoLayout query_info_layout(const Problem& p, int queries, bool statistics) {
  return query_info_layout(queries, statistics ? size_of(sum_type(p.q.type)) : 0, p.has_dropout(),
                           score_terms(p).need_place(), p.q_segment_ids.present);
}

TileGrid tile_grid(const Problem& p, const char* axis, int tile_size) {
  const Extents extents = extents_of(p, axis);
  const Packing packing = packing_of(p, axis);
  const i64 slots = packing == Packing::kNone ? ceil_div(extents.size[0], tile_size)
                                              : extents.size[0] / tile_size + p.batch.sequences();
  return {extents.batch, tile_size, static_cast<int>(slots), packing};
}

WorkOrder work_order(const Problem& p, const TileGrid& grid, int units, i64 unit_bytes,
                     int l2_bytes) {
  constexpr i64 kFewestInterleaved = 8;
  const i64 entries = grid.batch.count();
  const i64 tiles = grid.slots;
  if (tiles > 0 && entries > INT_MAX / units / tiles) {
    fail_value("the batch has ", entries, " entries of ", units, " runs of heads and ", tiles,
               " tiles; expected fewer than 2^31 tiles in all on a GPU");
  }
  const i64 fitting = l2_bytes / 2 / greater<i64>(unit_bytes, 1);
  const std::optional<int> chosen = tuned("interleaved");
  const i64 interleaved =
      lesser(chosen ? *chosen : greater(fitting, kFewestInterleaved), entries * units);
  return {static_cast<int>(entries), units, static_cast<int>(tiles), static_cast<int>(interleaved),
          entries_share_bias(p, grid.batch)};
}

}  // namespace trueattn::cuda
