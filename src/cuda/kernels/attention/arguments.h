// What the launch plans tell the main attention kernels, whichever family they are of.
#pragma once

#include "cuda/kernels/attention/tile_grid.h"
#include "formulas/attention/key_source.h"
#include "formulas/attention/tangent.h"

namespace trueattn::cuda {

constexpr double kLog2E = 1.4426950408889634;

// The element of an array of T that an Operand's strides lead to, whatever its `type`.
template <class T, class Index>
TRUEATTN_INLINE T* element(const Operand& array, const Index& b, i64 x = 0, i64 y = 0, i64 z = 0) {
  return static_cast<T*>(array.data) + array.offset(b, x, y, z);
}

// The problem's scalars, rounded on the host so that they take no registers.
template <class Real>
struct Scales {
  Real scale;
  Real inner;  // As `inner_scale`.
  Real softcap;
  Real exponent;  // Turns a difference of scores into a power of two.
  Real keep_scale;
};

struct ScalesByType {
  Scales<float> narrow;
  Scales<double> wide;

  template <class Real>
  TRUEATTN_INLINE const Scales<Real>& get() const {
    if constexpr (sizeof(Real) == sizeof(double)) {
      return wide;
    } else {
      return narrow;
    }
  }
};

// A range that atomic maxima widen, and that is empty while it is all zeros.
struct alignas(8) GrowingRange {
  static constexpr int kMost = 0x7fffffff;

  int most_less_begin, end;

  TRUEATTN_INLINE KeyRange range() const { return {end == 0 ? 0 : kMost - most_less_begin, end}; }
};

// What classifying a tile needs beyond the problem. Each is present just if its source is, but
// a backward pass always has `ranges`, and a forward pass only with q_positions or segment ids.
// Those of one token axis lie on its TileGrid.
struct TileSummaries {
  TileShape tile;
  Operand ranges;                   // RangeSummary (query tile)
  Operand q_segments, kv_segments;  // SegmentSummary (tile)
  Operand query_tiles;              // GrowingRange (key tile): those whose segments reach it.
  // TileKind (H, query tile, key tile), of the mask and the mask function together. If it is marked
  // as packed, query tiles lie at their slots.
  Operand mask_kinds;
  Operand mask_bits;  // u32 (H, T, key / 32), up to a whole tile. Absent for a huge mask.
};

// What a kernel knows about each of a tile's queries: one array after another, by byte offset.
struct QueryInfoLayout {
  int shift, log2_sum, row_term;  // Real; of no length in the forward pass.
  int keys;                       // KeyRange
  int words, position, segment;   // 8 bytes; of no length without their option.
  int bytes;
};

TRUEATTN_INLINE constexpr QueryInfoLayout query_info_layout(int queries, int statistic_bytes,
                                                            bool dropout, bool positions,
                                                            bool segments) {
  QueryInfoLayout at{};
  at.log2_sum = queries * statistic_bytes;
  at.row_term = 2 * at.log2_sum;
  at.keys = 3 * at.log2_sum;
  at.words = at.keys + queries * 8;
  at.position = at.words + (dropout ? queries * 8 : 0);
  at.segment = at.position + (positions ? queries * 8 : 0);
  at.bytes = at.segment + (segments ? queries * 8 : 0);
  return at;
}

// Where the blocks that share a tile of d_k or d_v add their parts. Absent if none is shared.
struct KeyGradientSums {
  static constexpr int kCell = 16;

  Operand sums;        // Real (G, S, D)
  Operand semaphores;  // int (G, slot of kCell keys, D / kCell); zero between launches.
};

struct ForwardArguments {
  Problem problem;
  Outputs outputs;
  ScalesByType scales;
  TileSummaries summaries;
};

struct BackwardArguments {
  Problem problem;
  Gradients gradients;
  ScalesByType scales;
  TileSummaries summaries;
  Operand query_info;  // Bytes (H, query slot): a whole tile's info at each place.
  KeyGradientSums d_k_sums, d_v_sums;
  int* tickets;  // Zero before the first launch; `draw_ticket` leaves it so.

  Slab slab;
  TileGrid key_tiles;  // The slab's, counted from its first.
  WorkOrder order;     // Over `key_tiles`.
  // If present, takes dS of every tile that is not hidden: before the logit's slope, not scaled,
  // in q's type. (H, T, S), with entries, heads and keys counted from the slab's first. Rows are
  // contiguous, start on 16 bytes and may be written up to a multiple of 16 bytes.
  Operand d_scores;
  Operand scores;  // Real, and indexed alike: what a score function was given, if that is kept.
  Operand d_slope_sums;  // ExactSum, shaped like d_alibi_slopes, if that is wanted.
};

// What the backward pass's tangent has beyond that. Its `d_scores` take the tangent of the bias's
// gradient.
struct BackwardTangentArguments {
  Tangents direction;
  Operand t_row_terms;  // Real (H, T)
  // Like `d_scores`, if a score function's tables are trained.
  Operand share_weights[ShareWeight::kCount];
};

}  // namespace trueattn::cuda
