// The shapes of Hopper kernels and their shared memory. The host uses them to find one that fits.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::cuda::hopper {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = 128;
constexpr int kGroupRows = 64;  // Of every MMA.
constexpr int kBackwardConsumers = 2;

// Room for a kernel's mbarriers and its schedule.
constexpr int kControlBytes = 512;

TRUEATTN_INLINE constexpr int panel_columns(int columns, int element_bytes) {
  return lesser(columns, 128 / element_bytes);
}

// Each panel starts where the swizzle's pattern does.
TRUEATTN_INLINE constexpr int tile_bytes(int rows, int columns, int element_bytes = 2) {
  const int panel = panel_columns(columns, element_bytes);
  return columns / panel * static_cast<int>(round_up(i64{rows} * panel * element_bytes, 1024));
}

// A buffer with one or more stages, by its offset in shared memory.
struct Staged {
  int offset, stage_bytes, stages;

  TRUEATTN_INLINE constexpr int end() const { return offset + stage_bytes * stages; }
  TRUEATTN_INLINE constexpr Staged then(int bytes, int count) const {
    return {end(), bytes, count};
  }
};

// What both passes' kernels have.
struct Shape {
  int dim, v_dim;  // The tiles' widths.
  int queries, keys;
  int own_stages;  // Of what a block keeps for a whole item: Q forward, K and V backward.
  int stages;      // Forward, of the bias and the words; backward, of all that a step needs.
  int bias_element_bytes;  // 0 with no bias.
  bool bias_by_query;      // Or else all queries share one row.
  bool dropout;
  int mask_rows;   // 0 with no mask, and 1 if all queries share it.
  int info_bytes;  // Of a tile's QueryInfo.

  TRUEATTN_INLINE constexpr int bias_rows() const { return bias_by_query ? queries : 1; }
  TRUEATTN_INLINE constexpr int bias_bytes() const {
    return bias_element_bytes == 0 ? 0 : tile_bytes(bias_rows(), keys, bias_element_bytes);
  }
  // The keys' dropout words, and then the mask's bits.
  TRUEATTN_INLINE constexpr int bits_bytes() const {
    return static_cast<int>(round_up((dropout ? keys * 8 : 0) + mask_rows * keys / 8, 16));
  }
};

struct ForwardLayout {
  static constexpr int kKeyStages = 2;

  Staged q, k, v, bias, bits, info, control;

  TRUEATTN_INLINE constexpr ForwardLayout(const Shape& s, int value_stages)
      : q{0, tile_bytes(s.queries, s.dim), s.own_stages},
        k(q.then(tile_bytes(s.keys, s.dim), kKeyStages)),
        v(k.then(tile_bytes(s.keys, s.v_dim), value_stages)),
        bias(v.then(s.bias_bytes(), s.stages)),
        bits(bias.then(s.bits_bytes(), s.stages)),
        info(bits.then(s.info_bytes, 1)),
        control(info.then(kControlBytes, 1)) {}
};

// What a backward kernel does with dS, beyond dK.
struct ScoreUses {
  bool d_q;
  bool stored;
  bool stored_before_slope;  // The bias's gradient, where there is a soft cap.
};

struct BackwardLayout {
  Staged k, v, q, d_out, bias;
  Staged d_scores;  // Over the bias, if each warp would write just the elements that it has read.
  Staged d_dots;    // What dQ is made from: d_scores, unless that lacks the logit's slope.
  Staged d_q;       // A stage for each consumer.
  Staged bits, info, control;

  TRUEATTN_INLINE constexpr BackwardLayout(const Shape& s, const ScoreUses& uses)
      : k{0, tile_bytes(s.keys, s.dim), s.own_stages},
        v(k.then(tile_bytes(s.keys, s.v_dim), s.own_stages)),
        q(v.then(tile_bytes(s.queries, s.dim), s.stages)),
        d_out(q.then(tile_bytes(s.queries, s.v_dim), s.stages)),
        bias(d_out.then(s.bias_bytes(), s.stages)),
        d_scores(
            s.bias_element_bytes == 2 && s.bias_by_query && s.keys > kGroupRows
                ? bias
                : bias.then(uses.d_q || uses.stored ? tile_bytes(s.queries, s.keys) : 0, s.stages)),
        d_dots(uses.d_q && uses.stored_before_slope ? d_scores.then(d_scores.stage_bytes, s.stages)
                                                    : d_scores),
        d_q(d_dots.then(uses.d_q ? s.queries * s.dim * 4 / kBackwardConsumers : 0,
                        kBackwardConsumers)),
        bits(d_q.then(s.bits_bytes(), s.stages)),
        info(bits.then(s.info_bytes, s.stages)),
        control(info.then(kControlBytes, 1)) {}
};

// The columns of a consumer's block of dQ. Two of them lie side by side, or one above the other.
TRUEATTN_INLINE constexpr int d_q_block_columns(const Shape& s) {
  return s.queries == kGroupRows ? s.dim / kBackwardConsumers : s.dim;
}

}  // namespace trueattn::cuda::hopper
