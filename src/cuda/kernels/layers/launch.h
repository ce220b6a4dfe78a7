// How the layers' kernels spread over threads. The host and the kernels both compile this.
#pragma once

#include "formulas/layers/product.h"
#include "formulas/layers/windows.h"

namespace trueattn::cuda {

constexpr int kLayerThreads = 256;
// The elements that one vector access moves, if they are 16 bits wide.
constexpr int kPack = 8;
// The most values that a team reduces at once.
constexpr int kMaxReduced = 2;

// The elements of a chunk that one thread holds.
TRUEATTN_INLINE constexpr int tile_slots(DType type) { return type == DType::kFloat64 ? 8 : 16; }

// A team of threads shares a row. Its members are neighbours, or, across rows, as far apart as a
// block has rows.
struct RowLaunch {
  layers::RowProblem problem;
  layers::Phase phase;
  int team_shift;    // The team has 2^team_shift threads.
  int member_shift;  // Members are 2^member_shift threads apart.
  bool packs;        // Whether a thread takes kPack neighbouring columns at a time, or one.
  u32 packed_roles;  // A bit for each array whose packs are contiguous, aligned and of the type.
  i64 row_blocks;
};

struct PoolLaunch {
  layers::PoolProblem problem;
  i64 elements;      // Of the destination.
  i64 inner_planes;  // Neighbouring threads take this many planes before the next x.
};

constexpr int kProductThreads = 128;
// The length of one step along a product's summed axis.
constexpr int kProductStepBytes = 128;

struct ProductLaunch {
  layers::ProductProblem problem;
  u32 row_blocks;
  bool stores_pieces;  // Whether the result's rows are whole, aligned pieces of 16 bytes.
};

}  // namespace trueattn::cuda
