// The parameters of the small kernels that run before and after the main ones.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/attention/d_q_layout.h"

namespace trueattn::cuda {

constexpr int kHelperThreads = 256;
constexpr int kHelperWarps = kHelperThreads / 32;

struct CheckEntriesParameters {
  Problem problem;
  Sequence* sequences;
  int* faulty;  // By entry.
  int blocks_per_pack;
};

// A result whose axes are put in the order (token, x, y).
struct TokenFill {
  Operand result;
  int size_x, size_y;
  float padding[2];  // For even and odd y.
};

struct FillTokensParameters {
  static constexpr int kMostResults = 4;

  Problem problem;
  const int* faulty;  // Of a packed call.
  BatchShape batch;
  int tokens;
  Packing packing;
  TokenFill fills[kMostResults];
};

struct SpoilParameters {
  const int* faulty;
  i64 entries;
  Operand result;
  BatchShape batch;
  i64 size[3];
};

// A slot of the hash table that leads from a segment id to its keys. All zeros while it is free.
struct alignas(16) SegmentSlot {
  int owner;  // One more than a key that has the id.
  GrowingRange keys;
};

// The tiles of a mask.
struct MaskTiles {
  BatchShape batch;
  int heads, query_tiles, key_tiles;

  TRUEATTN_INLINE i64 count() const { return batch.count() * heads * query_tiles * key_tiles; }
};

// The grid of an absent summary is all zeros.
struct SummarizeParameters {
  Problem problem;
  TileSummaries summaries;
  TileGrid query_tiles, key_tiles;
  MaskTiles mask;
  Operand segment_table;  // Two SegmentSlots (S)
};

struct RowTermsParameters {
  Problem problem;
  Outputs outputs;
  Operand d_out, d_lse;
  Operand query_info;
  Operand sink_terms;           // Real (H, query slot), if d_sinks is wanted.
  Operand sequence_sink_terms;  // Real (H): their sums, in a packed call.
  Operand ranges;               // TileSummaries::ranges, unless the summaries' kernel makes them.
  QueryInfoLayout layout;
  TileGrid tiles;
};

struct RowTangentsParameters {
  RowTermsParameters rows;
  Tangents direction;
  Operand t_row_terms;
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

struct WordsParameters {
  static constexpr int kMost = kHelperThreads;

  u64* to;
  int count;
  u64 words[kMost];
};

struct ClassifyParameters {
  Problem problem;
  TileShape tile;
  Operand kinds, dense_kinds;  // The latter are the mask's, if there is one.
  TileGrid query_tiles;        // Over the entries that differ.
  int heads, key_tiles;
  bool uses_ranges;  // Those of an entry hold for all that share its kinds.
};

// Where a share of a function's gradient is added.
struct ShareTarget {
  int number;  // In the generated source.
  int axes;    // Of its array, or -1 for the real tables.
  void* sums;
  // Of the tables: `sums` holds `count` elements from `first` on. `entries` gives each entry's own.
  i64 first, count;
  Operand entries;
};

// Over the elements of a stage. An entry and head has `parts` blocks.
struct StageParameters {
  Problem problem;
  int number, axes;
  int heads, parts;
  ShareTarget share;  // In the backward pass.
};

struct ShareParameters {
  StoredScoresParameters stored;
  ShareTarget share;
};

// Rounds `count` elements of the tables' gradient, from `first` on in row-major order.
struct TableGradientParameters {
  Operand result;
  BatchShape batch;
  i64 length, first, count;
  const void* of_stages;  // ExactSums, for these elements.
  const void* of_scores;  // ExactSums, for each entry's `span` elements from `span_first` on.
  i64 span_first, span;
};

}  // namespace trueattn::cuda
