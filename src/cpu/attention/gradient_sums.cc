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

GradientSums GradientSums::of_rows(const Operand& gradient, const Problem& p,
                                   Workspace& workspace) {
  GradientSums result = summed(gradient, extents_of(p, "HT"), sum_type(p.q.type), workspace);
  if (!result.wanted() || !p.packed) return result;
  set_packing(result.target_, p, "HT");
  result.unpacked_ =
      take_array(workspace, DType::kFloat64, extents_of(p, "ht").stored_by(gradient));
  return result;
}

void GradientSums::clear(const Context& context) const {
  if (summed_) clear_sums(target_, extents_, context);
}

void GradientSums::add_up_sequences(const Problem& p, const Context& context) const {
  const Extents extents = extents_of(p, "ht").stored_by(gradient_);
  clear_sums(unpacked_, extents, context);
  for (i64 entry = 0; entry < p.batch.count(); ++entry) {
    const Entry b = p.entry(entry);
    for (int head = 0; head < p.heads; ++head) {
      for (int query = 0; query < b.queries.count; ++query) {
        static_cast<double*>(unpacked_.data)[unpacked_.offset(b, head, query)] +=
            target_.real<double>(b, head, query);
      }
    }
  }
  finish_sums(unpacked_, extents, gradient_, context);
}

void GradientSums::finish(const Problem& p, const Context& context) const {
  if (unpacked_.present) return add_up_sequences(p, context);
  if (summed_ && !in_place_) finish_sums(target_, extents_, gradient_, context);
}

i64 previous_sharer(const Problem& p, i64 unit, const Operand& sums, bool shared_by_heads) {
  // Counts down by one on the shared axes alone, borrowing from the next where one is at 0.
  const BatchIndex b = p.batch.index(unit / p.kv_heads);
  i64 previous = unit;
  i64 step = 1;
  const auto count_down = [&](bool shared, i64 at, i64 size) {
    if (shared) previous += (at > 0 ? -1 : size - 1) * step;
    step *= size;
    return shared && at > 0;
  };
  if (count_down(shared_by_heads, unit % p.kv_heads, p.kv_heads)) return previous;
  for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
    if (count_down(sums.batch_stride[axis] == 0, b.at[axis], p.batch.size[axis])) return previous;
  }
  return -1;
}

}  // namespace trueattn::cpu
