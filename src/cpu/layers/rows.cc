// Spreads the row shape over threads.
#include <algorithm>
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
constexpr int kBundleGroups = 32;
constexpr int kShortSoftmax = 512;

// Groups of rows whose chunks are visited side by side.
template <class At>
struct Bundle {
  static constexpr int kMaxGroups = kBundleGroups;

  HWY_INLINE int groups() const { return count; }
  HWY_INLINE At at(int group, i64 chunk) const {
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

template <RowProgramId Which, class At>
HWY_NOINLINE void run_task(const Task& task) {
  auto layer = make_program<Which, At>(task.p);
  Bundle<At> bundle{task.p, {}, 0, false};
  for (i64 first = task.begin; first < task.end; first += task.bundle_size) {
    bundle.count = static_cast<int>(lesser<i64>(task.bundle_size, task.end - first));
    bundle.follows_another = first > task.begin;
    for (int g = 0; g < bundle.count; ++g) bundle.rows[g] = task.groups[first + g];
    RowDriver<decltype(layer), Bundle<At>>(layer, bundle, task.phase, task.part).run();
  }
}

// A short row's softmax is a chain of steps that wait for each other, so two rows take each step of
// RowDriver together. An odd last row stands for both.
template <RowProgramId Which, class At>
HWY_NOINLINE void run_short_softmax_task(const Task& task) {
  auto even = make_program<Which, At>(task.p);
  auto odd = make_program<Which, At>(task.p);
  for (i64 first = task.begin; first < task.end; first += 2) {
    const At at_even(task.p, {first, 1}, 0, false);
    const At at_odd(task.p, {lesser(first + 1, task.end - 1), 1}, 0, false);
    typename decltype(even)::Row even_row;
    typename decltype(odd)::Row odd_row;
    even.load(at_even, even_row);
    odd.load(at_odd, odd_row);
    const auto even_summary = even.summarize(at_even, even_row);
    const auto odd_summary = odd.summarize(at_odd, odd_row);
    even.finish(even_summary, even_row);
    odd.finish(odd_summary, odd_row);
    even.apply(at_even, even_row, true);
    odd.apply(at_odd, odd_row, true);
  }
}

// ReLU only selects, so 16-bit numbers need not be widened: it then runs at the speed of a copy.
HWY_NOINLINE void run_relu_task(const Task& task) {
  const RowProblem& p = task.p;
  const bool backward = p.program == RowProgramId::kActivationBackward;
  const i64 part_length = p.chunks_per_part * p.chunk_length;
  const i64 begin = task.part * part_length;
  const i64 count = lesser(part_length, p.columns.count - begin);
  const auto bits = [&](Role role) { return static_cast<int16_t*>(p[role].data) + begin; };
  const int16_t* x = bits(kX);
  const int16_t* from = bits(backward ? kDY : kX);
  int16_t* to = bits(backward ? kDX : kY);

  const Tag<int16_t> d;
  // As integers, the numbers from -0 to -inf come first and the negative NaNs after them.
  const auto minus_infinity = hn::Set(d, p.type == DType::kBFloat16 ? -0x80 : -0x400);
  const auto pass = [&](auto keys, auto values) HWY_ATTR {
    return hn::IfThenElseZero(hn::And(keys > minus_infinity, keys != hn::Zero(d)), values);
  };
  i64 i = 0;
  for (; i + kLanes<int16_t> <= count; i += kLanes<int16_t>) {
    hn::StoreU(pass(hn::LoadU(d, x + i), hn::LoadU(d, from + i)), d, to + i);
  }
  const auto rest = static_cast<size_t>(count - i);
  hn::StoreN(pass(hn::LoadN(d, x + i, rest), hn::LoadN(d, from + i, rest)), d, to + i, rest);
}

bool has_contiguous_lanes(const RowProblem& p) {
  return std::ranges::all_of(std::array{kX, kY, kDY, kDX}, [&](Role role) {
    return !p.has(role) || (p.across ? p[role].stride : p.column_strides(role))[0] == 1;
  });
}

bool is_dense_narrow_relu(const RowProblem& p) {
  return p.activation.kind == Activation::kRelu && size_of(p.type) == 2 && p.columns.rank == 1 &&
         !p.across && has_contiguous_lanes(p);
}

[[maybe_unused]] bool can_go_direct(const RowProblem& p) {
  const i64 run = p.columns.size[0];
  const bool whole = p.across ? p.rows.size[0] % kLanes<float> == 0 && run % 2 == 0
                              : run % (i64{2} * kLanes<float>) == 0;
  return p.type == DType::kBFloat16 && whole && has_contiguous_lanes(p) &&
         (p.columns.rank == 1 || run % p.chunk_length == 0);
}

template <RowProgramId Which, class Real>
auto runner_of(const RowProblem& p) {
  // Cross-entropy's time goes into its exponentials, and vocabularies have odd sizes.
  constexpr bool kIsLoss =
      Which >= RowProgramId::kCrossEntropyForward && Which <= RowProgramId::kCrossEntropyBackward;
  // Few processors are left with SSE2 alone, and each direct program takes long to compile.
  if constexpr (sizeof(Real) == 4 && !kIsLoss && HWY_TARGET != HWY_SSE2) {
    if constexpr (Which == RowProgramId::kSoftmaxForward ||
                  Which == RowProgramId::kSoftmaxBackward) {
      const bool is_short = !p.across && p.chunks == 1 && p.columns.count <= kShortSoftmax;
      if (is_short && can_go_direct(p)) return run_short_softmax_task<Which, RowChunk<Real, true>>;
    }
    if (can_go_direct(p)) return run_task<Which, RowChunk<Real, true>>;
  }
  return run_task<Which, RowChunk<Real, false>>;
}

template <class Real, size_t... kProgram>
auto task_runner(const RowProblem& p, std::index_sequence<kProgram...> /*programs*/) {
  if (is_dense_narrow_relu(p)) return run_relu_task;
  return std::array{
      runner_of<static_cast<RowProgramId>(kProgram), Real>...}[static_cast<int>(p.program)](p);
}

template <class Real>
void run_rows_in(const RowProblem& p, Phase phase, const Context& context) {
  const auto run = task_runner<Real>(p, std::make_index_sequence<kProgramCount>());
  const int lanes = p.across ? kLanes<Real> : 1;
  const LaneGroups groups(p.rows, lanes);
  const int bundle_size = p.across && p.chunks > 1 ? kBundleGroups : 1;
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
