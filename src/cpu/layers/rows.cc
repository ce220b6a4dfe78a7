// Spreads the row shape over threads.
#include <array>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/layers/kernels.h"
#include "cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/layers/rows.cc"
#include <hwy/foreach_target.h>

#include "cpu/layers/chunk-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {
namespace {

constexpr i64 kElementsPerTask = 1 << 15;
constexpr double kOperationsPerElement = 8;

// Groups of rows whose chunks are visited side by side.
template <class Real>
struct Bundle {
  static constexpr int kMaxGroups = 32;

  HWY_INLINE int groups() const { return count; }
  HWY_INLINE Chunk<Real> at(int group, i64 chunk) const {
    return {p, rows[group], chunk, group > 0 || (follows_another && p.chunks == 1)};
  }

  const RowProblem& p;
  std::array<LaneGroup, kMaxGroups> rows;
  int count;
  bool follows_another;
};

// One part of the groups from `begin` to `end`.
struct Task {
  const RowProblem& p;
  const LaneGroups& groups;
  Phase phase;
  int bundle_size;
  i64 begin, end, part;
};

template <Program Which, class Real>
HWY_NOINLINE void run_task(const Task& task) {
  auto layer = make_program<Which, Chunk<Real>>(task.p);
  Bundle<Real> bundle{task.p, {}, 0, false};
  for (i64 first = task.begin; first < task.end; first += task.bundle_size) {
    bundle.count = static_cast<int>(lesser<i64>(task.bundle_size, task.end - first));
    bundle.follows_another = first > task.begin;
    for (int g = 0; g < bundle.count; ++g) bundle.rows[g] = task.groups[first + g];
    RowDriver<decltype(layer), Bundle<Real>>(layer, bundle, task.phase, task.part).run();
  }
}

template <class Real, size_t... kProgram>
auto task_runner(Program program, std::index_sequence<kProgram...> /*programs*/) {
  return std::array{run_task<static_cast<Program>(kProgram), Real>...}[static_cast<int>(program)];
}

template <class Real>
void run_rows_in(const RowProblem& p, Phase phase, const Context& context) {
  const auto run = task_runner<Real>(p.program, std::make_index_sequence<kProgramCount>());
  const int lanes = p.across ? kLanes<Real> : 1;
  const LaneGroups groups(p.rows, lanes);
  const int bundle_size = p.across && p.chunks > 1 ? Bundle<Real>::kMaxGroups : 1;
  const i64 part_length = clamped<i64>(p.columns.count, 1, p.chunks_per_part * p.chunk_length);
  const i64 per_task = round_up(ceil_div(kElementsPerTask, part_length * lanes), bundle_size);
  const i64 batches = ceil_div(groups.count(), per_task);
  const i64 parts = phase == Phase::kMerge ? 1 : p.parts;
  const double work = static_cast<double>(p.rows.count) * kOperationsPerElement *
                      static_cast<double>(phase == Phase::kMerge ? p.parts : p.columns.count);
  cpu::parallel_for(cpu::thread_count(context, batches * parts, work), cpu::Subnormals::kKeep,
                    batches * parts, [&](i64 index, int /*worker*/) {
                      const i64 begin = index / parts * per_task;
                      run({p, groups, phase, bundle_size, begin,
                           lesser(begin + per_task, groups.count()), index % parts});
                    });
}

void run_rows(const RowProblem& p, Phase phase, const Context& context) {
  (p.type == DType::kFloat64 ? run_rows_in<double> : run_rows_in<float>)(p, phase, context);
}

}  // namespace
}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::layers {

void run_rows_on_cpu(const RowProblem& problem, Phase phase, const Context& context) {
  TRUEATTN_DISPATCH(run_rows)(problem, phase, context);
}

}  // namespace trueattn::layers
#endif
