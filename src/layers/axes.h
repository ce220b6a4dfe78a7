// Brings tensors of any rank and strides into the few axes that kernels count in.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/arguments.h"
#include "formulas/layers/rows.h"

namespace trueattn::layers {

// Bit i stands for axis i of a call's main tensor.
using AxisSet = u64;

inline AxisSet first_axes(int count) { return (AxisSet{1} << count) - 1; }

std::vector<i64> sizes_of(const Tensor& tensor, AxisSet axes);

// `tensor` has the main tensor's `axes`, and perhaps one more that counts fields. The array's
// strides are by axis of the main tensor, until AxisMerger has been over them.
Array spread(const std::optional<Tensor>& tensor, AxisSet axes);

// Rewrites the arrays' strides for one group of axes after another.
class AxisMerger {
 public:
  AxisMerger(const Tensor& main, std::span<Array* const> arrays);

  // Orders the axes as `main` lies in memory, and joins those that every array lets it.
  Axes merge(AxisSet axes);
  // Keeps one axis as it is. A negative one is absent.
  void keep(int axis);

 private:
  bool continues(int axis, i64 size) const;

  const Tensor& main_;
  std::span<Array* const> arrays_;
  std::vector<Array> original_;
  int kept_ = 0;
};

// How far apart a stride puts elements. One that repeats an element is the farthest.
u64 distance(i64 stride);

}  // namespace trueattn::layers
