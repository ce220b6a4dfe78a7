// The launches around a packed or paged call, which check its indices on the GPU.
#pragma once

#include <cmath>

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

class Entries {
 public:
  Entries(const Problem& p, Workspace& workspace);

  // With its sequences, as all other kernels are to see it.
  const Problem& problem() const { return parameters_.problem; }

  void begin(const Stream& stream) const;

  // Zeros for the tokens outside any sequence, and NaN for a faulty entry.
  void finish(const Stream& stream, const Outputs& outputs, float empty_lse = -INFINITY) const;
  void finish(const Stream& stream, const Gradients& gradients) const;

 private:
  void fill_tokens(const Stream& stream, const char* axis,
                   std::initializer_list<TokenFill> fills) const;

  CheckEntriesParameters parameters_;
};

}  // namespace trueattn::cuda
