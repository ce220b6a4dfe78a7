// An operand as TMA sees it: columns, rows, heads, and one axis for the whole batch.
#pragma once

#include <optional>

#include "cuda/kernels/attention/hopper/parameters.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda::hopper {

class MappedOperand {
 public:
  // These are empty if TMA cannot address the operand.
  // (rows, heads, columns), like q, k and v. A pack is one matrix.
  static std::optional<MappedOperand> of_tokens(Operand operand, const BatchShape& batch, int rows,
                                                int heads, int columns);
  // (heads, rows, columns), like the bias. If its rows are all the same, it has one.
  static std::optional<MappedOperand> of_scores(const Operand& operand, const BatchShape& batch,
                                                int heads, int rows, int columns);

  // For copies of one panel of a tile.
  TensorMap encode(const Stream& stream, int tile_rows, int tile_columns) const;
  const PlaneSteps& steps() const { return steps_; }

 private:
  struct Axis {
    i64 size, stride;
  };

  static std::optional<MappedOperand> of(const Operand& operand, const BatchShape& batch,
                                         Axis columns, Axis rows, Axis heads);

  TensorMapLayout layout_{};
  PlaneSteps steps_{};
};

}  // namespace trueattn::cuda::hopper
