// From a checked list of expressions to a graph.
#pragma once

#include <algorithm>
#include <functional>

#include "formulas/attention/problem.h"
#include "functions/graph.h"

namespace trueattn::functions {

// BATCH, HEAD, QUERY and KEY may be at most this far from 0, so that their differences fit 32 bits.
constexpr i64 kFarthestIndex = (i64{1} << 30) - 1;

// What is known of a call's indices and tables.
struct Bounds {
  Range batch, head, query, key;
  std::function<Range(const Table&)> of_integers;  // May be empty.
};

// What the shapes and scalars tell.
Bounds bounds_without_data(const Problem& p);

struct Lowering {
  Range distances;  // KEY less QUERY, at the pairs that count.
  bool has_diagonals;
  bool tables_differ_by_entry;  // The real ones, their gradients or their tangents.
};

struct Lowered {
  Graph graph;
  int score;  // It is NaN where an index was out of range or an integer was divided by 0.
  int mask;   // It holds at such a fault of its own.
  Range distances;
};

inline bool differs_by_entry(const Operand& x) {
  return std::ranges::any_of(x.batch_stride, std::identity());
}

Lowered lower(const Problem& p, const Bounds& bounds, const Lowering& how);

}  // namespace trueattn::functions
