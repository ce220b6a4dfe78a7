// The portable kernels' tile shapes, shared memory and parameters.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/attention/d_q_layout.h"

namespace trueattn::cuda {

// The options that take shared memory.
struct SharedOptions {
  int element_bytes;
  int bias_bytes;  // 0 without a bias.
  bool bias_by_query;
  bool dropout, positions, segments;
  int directions;  // Each has its own copy of the tiles before the bias.
};

// A head that is too large for a block is cut into slices of `dim` or `v_dim` columns. Dot products
// go through all slices, and a block makes one slice of each result.
struct PortableShape {
  int queries, keys, warps;
  int dim, v_dim;  // Multiples of 32.
  int stages;      // Backward: buffers for a step's operands.
};

// Byte offsets. In the backward pass all from `q` to `key_words` repeat for each stage.
struct SharedLayout {
  int k, v, weights, d_logits;
  int q, d_out, bias, info, key_words, stage_bytes;
  int job, tangents, tangent_bytes, bytes;
};

constexpr int kJobBytes = 192;
constexpr int kMaxHeadsPerBlock = 4;

TRUEATTN_INLINE constexpr SharedLayout shared_layout(const PortableShape& shape,
                                                     const SharedOptions& options, bool backward) {
  const int element = options.element_bytes;
  const int scores = backward ? shape.queries * shape.keys * element : 0;
  const int statistic_bytes = backward ? greater(element, 4) : 0;
  SharedLayout at{};
  at.v = at.k + shape.keys * shape.dim * element;
  at.weights = at.v + shape.keys * shape.v_dim * element;
  at.d_logits = at.weights + scores;
  at.q = at.d_logits + scores;
  at.d_out = at.q + shape.queries * shape.dim * element;
  at.bias = at.d_out + (backward ? shape.queries * shape.v_dim * element : 0);
  at.info = at.bias + (options.bias_by_query ? shape.queries : 8) * shape.keys * options.bias_bytes;
  const QueryInfoLayout info = query_info_layout(shape.queries, statistic_bytes, options.dropout,
                                                 options.positions, options.segments);
  at.key_words = at.info + info.bytes;
  at.stage_bytes = at.key_words + (options.dropout ? shape.keys * 8 : 0) - at.q;
  at.job = at.q + shape.stages * at.stage_bytes;
  at.tangents = static_cast<int>(round_up(at.job + kJobBytes, 128));
  at.tangent_bytes = at.bias;
  at.bytes = options.directions == 0 ? at.job + kJobBytes
                                     : at.tangents + options.directions * at.tangent_bytes;
  return at;
}

// In a row-invariant call every row folds its keys in chunks of this many.
constexpr int kChunkKeys = 512;

// The ranges of keys that decoding gives to separate blocks, and their results if there are
// several.
struct KeySplits {
  int count, keys;
  int pitch;
  Operand totals;  // RowTotal (T, H, split)
  void* outputs;   // `pitch` Reals for each total, not normalised; unwritten if its sum is 0.
};

struct PortableForwardParameters {
  ForwardArguments arguments;
  TileGrid query_tiles;
  // Over `query_tiles`. In decoding its entries are all of their slots, and its tiles the splits.
  WorkOrder order;
  int v_slices;
  int row_tiles;  // Decoding: of a tile's queries times a key head's heads. Else 1.
  KeySplits splits;
};

struct MergeSplitsParameters {
  ForwardArguments arguments;
  TileGrid queries;  // With tiles of one.
  KeySplits splits;
};

struct PortableBackwardParameters {
  BackwardArguments arguments;
  int heads_per_block;
  DqAccumulator d_q_accumulator;
};

struct PortableBackwardTangentParameters {
  PortableBackwardParameters backward;
  BackwardTangentArguments tangents;
};

struct PortableTangentParameters {
  ForwardArguments arguments;  // Its outputs are the results.
  Outputs saved;
  Tangents directions[kMaxDirections];
  TileGrid query_tiles;
  WorkOrder order;  // Over `query_tiles`.
  int v_slices;
};

}  // namespace trueattn::cuda
