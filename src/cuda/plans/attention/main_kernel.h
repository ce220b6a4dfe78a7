// The seam between the launch plans and the families of kernels that do the matrix products.
//
// A plan owns everything around the main kernel: summaries, the bias's aligned copy, row terms,
// the scratch and its slabs, and the gradients that come from a stored dS.
#pragma once

#include <memory>

#include "attention/derivatives.h"
#include "base/call_counts.h"
#include "base/error.h"
#include "cuda/kernels/attention/arguments.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

class MainKernel {
 public:
  virtual ~MainKernel() = default;

  virtual KernelFamily family() const = 0;

  // The shape for which tiles are classified and QueryInfo laid out. Keys are a multiple of 32.
  virtual TileShape tile() const = 0;

  // If so, the plan gives it a bias whose rows are contiguous and whose other strides are multiples
  // of 16 bytes, by copying if need be. A misaligned address alone causes no copy.
  virtual bool copies_bias_tiles() const = 0;

  // Takes the kernel's own buffers. Called once, before anything is launched.
  virtual void reserve(Workspace& /*workspace*/) {}
};

class ForwardKernel : public MainKernel {
 public:
  virtual void launch(const Stream& stream, const ForwardArguments& arguments) const = 0;
};

class BackwardKernel : public MainKernel {
 public:
  // A block sums d_k and d_v over this many query heads. Divides the group's size.
  virtual int heads_per_block() const = 0;

  // If d_q is wanted and the kernel does not make it, the plan does, from the stored dS. That needs
  // a 16-bit type, and the kernel must then apply the logit's slope to what it stores.
  virtual bool makes_d_q() const = 0;

  // `launch` is called for each slab, in the order of keys, between these two.
  virtual void begin(const Stream& /*stream*/) const {}
  virtual void launch(const Stream& stream, const BackwardArguments& arguments) const = 0;
  // In place of `launch`, for a kernel that was chosen for a tangent pass.
  virtual void launch_tangent(const Stream& /*stream*/, const BackwardArguments& /*arguments*/,
                              const BackwardTangentArguments& /*tangents*/) const {
    fail(TRUEATTN_INTERNAL_ERROR, "a backward kernel without a tangent pass was chosen for one");
  }
  virtual void end(const Stream& /*stream*/, const BackwardArguments& /*arguments*/) const {}
};

// The best kernel that serves the problem, which has at least one query. A workspace query passes
// null addresses, and takes the larger of this kernel's need and the portable one's.
std::unique_ptr<ForwardKernel> choose_forward(const Problem& p, const DeviceProperties& device);
std::unique_ptr<BackwardKernel> choose_backward(const Problem& p, const Derivatives& derivatives,
                                                const DeviceProperties& device);

// These serve every problem, and their buffers do not depend on addresses.
std::unique_ptr<ForwardKernel> portable_forward(const Problem& p, const DeviceProperties& device);
std::unique_ptr<BackwardKernel> portable_backward(const Problem& p, const Derivatives& derivatives,
                                                  const DeviceProperties& device);
// Its arguments' outputs are the results.
std::unique_ptr<ForwardKernel> portable_tangent(const Problem& p, const Outputs& saved,
                                                std::span<const Tangents> directions,
                                                const DeviceProperties& device);

// Whether the portable forward kernel would split the keys, which beats any other for few queries.
bool is_decoding(const Problem& p);

}  // namespace trueattn::cuda
