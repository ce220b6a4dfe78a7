#include "cpu/attention/gradient_sums.h"

namespace trueattn::cpu {

GradientSums GradientSums::direct(const Operand& gradient) {
  GradientSums result;
  if (!gradient.empty) result.target_ = gradient;
  return result;
}

GradientSums GradientSums::summed(const Operand& gradient, const Extents& extents, DType real,
                                  Workspace& workspace) {
  GradientSums result;
  if (!gradient.present || gradient.empty) return result;
  result.gradient_ = gradient;
  result.extents_ = extents;
  result.summed_ = true;
  result.in_place_ = gradient.type == real && gradient.stride[2] == 1 &&
                     extents.count() == extents.stored_by(gradient).count();
  result.target_ = result.in_place_ ? gradient : take_array(workspace, real, extents);
  return result;
}

GradientSums GradientSums::as_needed(const Operand& gradient, const Extents& full, DType real,
                                     Workspace& workspace) {
  const Extents own = full.stored_by(gradient);
  if (own.count() == full.count()) return direct(gradient);
  return summed(gradient, own, real, workspace);
}

void GradientSums::clear(const Context& context) const {
  if (summed_) clear_sums(target_, extents_, context);
}

void GradientSums::finish(const Context& context) const {
  if (summed_ && !in_place_) finish_sums(target_, extents_, gradient_, context);
}

i64 previous_sharer(const Unit& unit, const Operand& sums, bool shared_by_heads) {
  // Counts down by one on the shared axes alone, borrowing from the next where one is at 0.
  i64 previous = unit.index;
  i64 step = 1;
  const auto count_down = [&](bool shared, i64 at, i64 size) {
    if (shared) previous += (at > 0 ? -1 : size - 1) * step;
    step *= size;
    return shared && at > 0;
  };
  if (count_down(shared_by_heads, unit.kv_head, unit.problem.kv_heads)) return previous;
  for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
    if (count_down(sums.batch_stride[axis] == 0, unit.batch.at[axis],
                   unit.problem.batch.size[axis]))
      return previous;
  }
  return -1;
}

}  // namespace trueattn::cpu
