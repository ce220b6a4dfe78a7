// The sequences of a packed call, faulty entries, and the results that no kernel writes for them.
#pragma once

#include <cmath>

#include "attention/extents.h"

namespace trueattn::cpu {

class Entries {
 public:
  Entries(const Problem& p, Workspace& workspace);

  // Checks the indices, and returns the problem's `sequences`.
  const Sequence* read(const Problem& p) const;

  // After the kernels: zeros for the tokens outside any sequence, and NaN for a faulty entry.
  void finish(const Problem& p, const Outputs& outputs, double empty_lse = -HUGE_VAL) const;
  void finish(const Problem& p, const Gradients& gradients) const;

 private:
  void fill_tokens(const Problem& p, const Operand& x, std::string_view axes,
                   std::array<double, 2> padding) const;

  size_t count_;  // 0 unless the call is packed or paged.
  Sequence* sequences_;
  bool* faulty_;
};

}  // namespace trueattn::cpu
