// The parameters of the small kernels that run before and after the main ones.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/attention/d_q_layout.h"

namespace trueattn::cuda {

constexpr int kHelperThreads = 256;
constexpr int kHelperWarps = kHelperThreads / 32;

// The extents of one array of TileSummaries.
struct SummaryExtents {
  BatchShape batch;
  int heads, query_tiles, key_tiles;
  i64 count;  // Their product, or 0 if the array is absent.
};

struct SummarizeParameters {
  Problem problem;
  TileSummaries summaries;
  SummaryExtents ranges, q_segments, kv_segments, mask;
};

struct RowTermsParameters {
  Problem problem;
  Outputs outputs;
  Operand d_out, d_lse;
  Operand query_info;
  Operand sink_terms;  // Real (H, query tile), if d_sinks is wanted.
  Operand ranges;      // TileSummaries::ranges, unless they come from q_positions.
  QueryInfoLayout layout;
  int tile_queries, query_tiles;
};

// An array of up to seven axes, summed over some of them.
struct StridedSumParameters {
  static constexpr int kMaxAxes = kMaxBatchAxes + 3;

  struct Axis {
    i64 size;
    i64 source_stride, result_stride, partial_stride;
  };

  const void* source;
  void* result;
  void* partial;  // Real, for sums that take several launches.
  bool first, last;

  Axis columns;                           // Kept, and moved in pieces.
  Axis terms;                             // Summed, by `ways` threads side by side.
  Axis kept[kMaxAxes], summed[kMaxAxes];  // The others, innermost first.
  int kept_axes, summed_axes;
  i64 pieces;       // Of the result.
  i64 outer_terms;  // The product of the sizes in `summed`.
  int ways;
};

struct StoredScoresParameters {
  BackwardArguments arguments;
  WorkOrder order;  // Over query tiles, for single heads.
  int slices;
  DqAccumulator sums;  // Holds dQ from one slab of keys to the next.
};

}  // namespace trueattn::cuda
