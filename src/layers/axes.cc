#include "layers/axes.h"

#include <algorithm>
#include <cstdlib>

namespace trueattn::layers {
namespace {

bool has_axis(AxisSet axes, int axis) { return (axes >> axis & 1) != 0; }

}  // namespace

u64 distance(i64 stride) { return static_cast<u64>(std::abs(stride)) - 1; }

std::vector<i64> sizes_of(const Tensor& tensor, AxisSet axes) {
  std::vector<i64> sizes;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (has_axis(axes, axis)) sizes.push_back(tensor.size[axis]);
  }
  return sizes;
}

Array spread(const std::optional<Tensor>& tensor, AxisSet axes) {
  Array array{};
  if (!tensor) return array;
  array.data = tensor->data;
  array.type = tensor->type;
  array.present = true;
  int own = 0;
  for (int axis = 0; axis < kMaxRank; ++axis) {
    if (has_axis(axes, axis)) array.stride[axis] = tensor->stride[own++];
  }
  if (own < tensor->rank) array.field_stride = tensor->stride[own];
  return array;
}

AxisMerger::AxisMerger(const Tensor& main, std::span<Array* const> arrays)
    : main_(main), arrays_(arrays) {
  original_.reserve(arrays.size());
  for (const Array* array : arrays) original_.push_back(*array);
}

Axes AxisMerger::merge(AxisSet axes) {
  std::vector<int> order;
  for (int axis = main_.rank - 1; axis >= 0; --axis) {
    if (has_axis(axes, axis) && main_.size[axis] != 1) order.push_back(axis);
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return distance(main_.stride[a]) < distance(main_.stride[b]);
  });
  Axes merged{.rank = 0, .count = 1, .size = {1}};
  for (const int axis : order) {
    merged.count *= main_.size[axis];
    if (merged.rank > 0 && continues(axis, merged.size[merged.rank - 1])) {
      merged.size[merged.rank - 1] *= main_.size[axis];
    } else {
      merged.size[merged.rank++] = main_.size[axis];
      keep(axis);
    }
  }
  if (merged.rank == 0) {
    merged.rank = 1;
    keep(-1);
  }
  return merged;
}

void AxisMerger::keep(int axis) {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    arrays_[i]->stride[kept_] = axis < 0 ? 0 : original_[i].stride[axis];
  }
  ++kept_;
}

// Whether a step along `axis` is `size` steps along the axis kept last.
bool AxisMerger::continues(int axis, i64 size) const {
  for (size_t i = 0; i < arrays_.size(); ++i) {
    i64 step = 0;
    if (__builtin_mul_overflow(arrays_[i]->stride[kept_ - 1], size, &step)) return false;
    if (step != original_[i].stride[axis]) return false;
  }
  return true;
}

}  // namespace trueattn::layers
