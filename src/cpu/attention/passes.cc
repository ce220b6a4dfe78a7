#include "cpu/attention/passes.h"

#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/line.h"
#include "cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/passes.cc"
#include <hwy/foreach_target.h>

#include "cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

void round_line(const Line& from, int count, const Line& to) {
  if (from.type == DType::kFloat64) {
    store_row(reinterpret_cast<const double*>(from.data), 1.0, count, to.data, to.type, to.stride);
  } else {
    store_row(reinterpret_cast<const float*>(from.data), 1.0F, count, to.data, to.type, to.stride);
  }
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {
namespace {

struct Place {
  BatchIndex batch;
  i64 x, y;

  Line of(const Operand& operand) const {
    return {operand.address(batch, x, y), operand.type, operand.stride[2]};
  }
};

// Visits each line, the first axis fastest: where that one is innermost in memory, as heads are in
// T5's bias, one task then uses up each cache line that it touches.
template <class Visit>
void for_each_line(const Extents& extents, i64 work_per_line, const Context& context,
                   const Visit& visit) {
  if (extents.count() == 0) return;
  constexpr i64 kWorkPerTask = 8192;
  constexpr double kOperationsPerElement = 20;
  const i64 slices = extents.batch.count() * extents.size[1];
  const i64 work_per_slice = extents.size[0] * greater<i64>(work_per_line, 1);
  const i64 per_task = ceil_div(kWorkPerTask, work_per_slice);
  const i64 tasks = ceil_div(slices, per_task);
  const int threads = thread_count(
      context, tasks, kOperationsPerElement * static_cast<double>(slices * work_per_slice));
  parallel_for(threads, Subnormals::kFlush, tasks, [&](i64 task, int /*worker*/) {
    for (i64 slice = task * per_task; slice < lesser(slices, (task + 1) * per_task); ++slice) {
      Place place{extents.batch.index(slice / extents.size[1]), 0, slice % extents.size[1]};
      for (; place.x < extents.size[0]; ++place.x) visit(place);
    }
  });
}

template <class Bits>
void gather(const Line& from, i64 count, char* to) {
  for (i64 i = 0; i < count; ++i)
    std::memcpy(to + i * sizeof(Bits), from.data + i * from.stride * i64{sizeof(Bits)},
                sizeof(Bits));
}

// The axes of `all` that `kept` lacks; the others have size 1.
Extents summed_extents(const Extents& all, const Operand& kept) {
  Extents summed = all;
  for (int axis = 0; axis < kMaxBatchAxes; ++axis) {
    if (kept.batch_stride[axis] != 0) summed.batch.size[axis] = 1;
  }
  for (int axis = 0; axis < 3; ++axis) {
    if (kept.stride[axis] != 0) summed.size[axis] = 1;
  }
  return summed;
}

// `sums` starts at the first term of the line `to`.
void add_up_line(const Operand& sums, const Extents& summed, i64 count, const Line& to) {
  constexpr i64 kChunk = 256;
  for (i64 first = 0; first < count; first += kChunk) {
    const i64 width = lesser(kChunk, count - first);
    std::array<double, kChunk> totals;
    std::fill_n(totals.begin(), width, 0);
    for (i64 entry = 0; entry < summed.batch.count(); ++entry) {
      for (Place term{summed.batch.index(entry), 0, 0}; term.x < summed.size[0]; ++term.x) {
        for (term.y = 0; term.y < summed.size[1]; ++term.y) {
          const Line line = term.of(sums).from(first);
          for (i64 i = 0; i < width; ++i) totals[i] += line.get<double>(i);
        }
      }
    }
    for (i64 i = 0; i < width; ++i) to.set(first + i, totals[i]);
  }
}

}  // namespace

void prepare_to_fill(const Operand& x, const Extents& extents) {
  if (!x.present || x.empty) return;
  const Extents own = extents.stored_by(x);
  const i64 last = x.offset(own.batch.index(own.batch.count() - 1), own.size[0] - 1,
                            own.size[1] - 1, own.size[2] - 1);
  if (last + 1 == own.count()) advise_huge_pages(x.data, own.count() * size_of(x.type));
}

AdjacentBias::AdjacentBias(const Problem& p, Workspace& workspace) {
  if (p.bias.stride[2] == 0 || p.bias.stride[2] == 1) return;
  copy_ = take_array(workspace, p.bias.type, score_extents(p).stored_by(p.bias));
}

Operand AdjacentBias::prepare(const Problem& p, const Context& context) const {
  if (!copy_.present) return p.bias;
  const int size = size_of(p.bias.type);
  const auto copy_line = size == 2 ? gather<u16> : size == 4 ? gather<u32> : gather<u64>;
  for_each_line(score_extents(p).stored_by(p.bias), p.kv_len, context, [&](const Place& place) {
    copy_line(place.of(p.bias), p.kv_len, place.of(copy_).data);
  });
  return copy_;
}

void clear_sums(const Operand& sums, const Extents& extents, const Context& context) {
  for_each_line(extents, extents.size[2], context, [&](const Place& place) {
    std::memset(place.of(sums).data, 0, extents.size[2] * size_of(sums.type));
  });
}

void finish_sums(const Operand& sums, const Extents& extents, const Operand& to,
                 const Context& context) {
  const Extents kept = extents.stored_by(to);
  const Extents summed = summed_extents(extents, to);
  const auto round = TRUEATTN_DISPATCH(round_line);
  for_each_line(kept, kept.size[2] * summed.count(), context, [&](const Place& place) {
    if (summed.count() == 1 && to.stride[2] != 0) {
      round(place.of(sums), static_cast<int>(kept.size[2]), place.of(to));
    } else {
      Operand terms = sums;
      terms.data = place.of(sums).data;
      add_up_line(terms, summed, kept.size[2], place.of(to));
    }
  });
}

}  // namespace trueattn::cpu
#endif
