// What the Hopper kernels are launched with.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/attention/d_q_layout.h"
#include "cuda/kernels/tensor_map.h"

namespace trueattn::cuda::hopper {

// Where a matrix lies on the last three axes of its tensor map.
struct Plane {
  int first_row, head, entry;
};

// A tensor map has one axis for all batch axes, whose stride divides each of theirs.
struct PlaneSteps {
  int entry[kMaxBatchAxes];
  int head;  // 0 if the heads share a matrix, else 1.

  TRUEATTN_INLINE Plane at(const BatchIndex& b, int head_index, int first_row = 0) const {
    Plane plane{first_row, head_index * head, 0};
    for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
      plane.entry += static_cast<int>(b.at[axis]) * entry[axis];
    }
    return plane;
  }
  TRUEATTN_INLINE Plane of_queries(const Entry& b, int head_index) const {
    return at(b, head_index, b.queries.first);
  }
  TRUEATTN_INLINE Plane at(const KeySource& keys) const {
    return at(keys.entry, keys.head, keys.entry.keys.first);
  }
};

// Tensor maps and their steps lie apart, since a map's alignment would pad each pair.
template <class T>
struct ForwardOperands {
  T q, k, v, bias;
};

template <class T>
struct BackwardOperands {
  T q, k, v, bias, d_out, d_scores;
};

struct ForwardParameters {
  ForwardOperands<TensorMap> maps;
  ForwardOperands<PlaneSteps> planes;
  ForwardArguments arguments;
  TileGrid query_tiles;
  WorkOrder order;  // Over `query_tiles`, from the last.
  int* tickets;
};

struct BackwardParameters {
  BackwardOperands<TensorMap> maps;
  BackwardOperands<PlaneSteps> planes;
  BackwardArguments arguments;
  DqAccumulator d_q;
  int heads_per_block;
};

}  // namespace trueattn::cuda::hopper
