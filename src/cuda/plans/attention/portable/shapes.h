// The choice of the portable kernels' tiles. It follows from types, head sizes, options and the
// GPU, and never from the batch, the number of key heads or a timing: those would change the bits.
#pragma once

#include "attention/derivatives.h"
#include "cuda/kernels/attention/portable/shapes.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel.h"

namespace trueattn::cuda {

constexpr int kMostDecodingQueries = 16;

struct PortableChoice {
  PortableShape shape;
  SharedOptions options;
  int dim_slices, v_slices;  // Equal in the backward pass.
  int shared_bytes;
};

// Whether the forward pass is row invariant. The sizes of a pack come from all its sequences, so
// they must never decide the bits of one.
inline bool sums_by_chunk(const Problem& p) { return p.row_invariant || p.packed; }

PortableChoice choose_forward_shape(const Problem& p, bool decoding, bool folds_chunks,
                                    const DeviceProperties& device);
PortableChoice choose_tangent_shape(const Problem& p, int directions,
                                    const DeviceProperties& device);
PortableChoice choose_backward_shape(const Problem& p, const Derivatives& derivatives,
                                     const DeviceProperties& device);

// With the settings that all passes have.
Kernel portable_kernel(const char* file, const char* entry, const Problem& p,
                       const PortableChoice& choice);

}  // namespace trueattn::cuda
