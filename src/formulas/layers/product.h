// One matrix product of a linear layer, in the form that both back ends run. Plain data.
#pragma once

#include "formulas/layers/rows.h"

namespace trueattn::layers {

// A matrix as evenly spaced elements in lines, which may themselves lie along several axes.
struct Lines {
  void* data;
  i64 step;  // Between the elements of a line.
  Axes axes;
  i64 stride[kMaxAxes];

  TRUEATTN_INLINE i64 offset(i64 line, i64 element = 0) const {
    return axes.offset(stride, line) + element * step;
  }
};

// Whether the lines are contiguous and evenly spaced.
TRUEATTN_INLINE bool is_dense(const Lines& lines) {
  return lines.step == 1 && lines.axes.rank == 1;
}

// A product sums over one axis of each factor, and keeps the other.
struct Factor : Lines {
  bool keeps_lines;  // Otherwise it sums over the lines, and keeps the places within them.
};

// result(i, j) = bias(i, j) + the sum over k of left(i, k) * right(j, k). A back end takes that sum
// in an order that follows from `depth` alone.
struct ProductProblem {
  DType type;
  i64 rows, columns, depth;
  Factor left, right;
  Lines result;  // Each line is a row.
  Lines bias{};  // Likewise.
  bool has_bias = false;
  void* scratch = nullptr;
};

}  // namespace trueattn::layers
