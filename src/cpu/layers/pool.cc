// The window shape on the CPU. Each lane has a plane to itself, so all share one geometry.
#include <array>

#include "cpu/dispatch.h"
#include "cpu/layers/kernels.h"
#include "cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/layers/pool.cc"
#include <hwy/foreach_target.h>

#include "cpu/layers/lanes-inl.h"
#include "cpu/layers/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {
namespace {

#include "formulas/layers/pool.inl"

constexpr i64 kElementsPerTask = 1 << 16;

template <class Real, int Groups>
struct Planes {
  using V = Lanes<Real>;
  static constexpr int kGroups = Groups;
  static constexpr int kLine = kTileBytes / sizeof(Slot<V, Groups>);
  static constexpr int kSpan = kLine;
  using Line = std::array<Slot<V, Groups>, kLine>;

  HWY_INLINE static int length(Range span) { return span.size(); }

  // The next line of the destination takes the same range, `lines` further on.
  HWY_INLINE Block block(const Array& array, int z, int y, Range range, int lines) const {
    return {p.offset(array, group.first, z, y, range.begin),
            array.stride[0],
            p.x_stride(array),
            group.lanes,
            range.size(),
            Groups,
            lines * array.stride[p.planes.rank + 1]};
  }

  HWY_INLINE void read(const Array& array, int z, int y, Range range, Line& line) const {
    Tiles<Real>::load(array, block(array, z, y, range, p.backward ? 1 : p.y.stride),
                      reinterpret_cast<Real*>(line.data()));
  }

  HWY_INLINE void write(const Array& array, int z, int y, Range range,
                        const Slot<V, Groups>* values) const {
    Tiles<Real>::store(array, block(array, z, y, range, 1), reinterpret_cast<const Real*>(values));
  }

  const PoolProblem& p;
  LaneGroup group;
};

// The work is counted in spans, each for one group of planes, in the order of memory.
struct Spans {
  const PoolProblem& p;
  LaneGroups groups;
  int length;  // Of a span.
  i64 per_line;
  i64 inner_groups;  // These many groups take their turn at a span before the next.

  i64 count() const { return groups.count() * p.extent(p.z) * p.extent(p.y) * per_line; }
};

template <class Tile, template <bool, class> class Pass, bool Maximum>
HWY_NOINLINE void run_spans(const Spans& spans, i64 begin, i64 end) {
  const PoolProblem& p = spans.p;
  Tile planes{p, {}};
  Pass<Maximum, Tile> pass(p, planes);
  for (i64 index = begin; index < end; ++index) {
    Digits digits{index};
    const i64 inner_group = digits.take(spans.inner_groups);
    const int x = static_cast<int>(digits.take(spans.per_line)) * spans.length;
    const int y = static_cast<int>(digits.take(p.extent(p.y)));
    const int z = static_cast<int>(digits.take(p.extent(p.z)));
    planes.group = spans.groups[digits.rest * spans.inner_groups + inner_group];
    pass.run(z, y, {x, lesser(x + spans.length, p.extent(p.x))});
  }
}

template <class Real, int Groups>
void run_pool_by(const PoolProblem& p, const Context& context) {
  using Tile = Planes<Real, Groups>;
  constexpr int kWidth = Groups * kLanes<Real>;
  // Going forward, the inputs of a span's windows fit one piece of a line if they can.
  const int length =
      p.backward ? Tile::kSpan : greater(Tile::kLine - 1 - p.x.reach(), 0) / p.x.stride + 1;
  const Spans spans{p, LaneGroups(p.planes, kWidth), length, ceil_div(p.extent(p.x), length),
                    p.planes_are_inner ? ceil_div(p.planes.size[0], kWidth) : 1};
  const auto forward =
      p.maximum ? run_spans<Tile, PoolForward, true> : run_spans<Tile, PoolForward, false>;
  const auto backward =
      p.maximum ? run_spans<Tile, PoolBackward, true> : run_spans<Tile, PoolBackward, false>;
  const auto run = p.backward ? backward : forward;

  const double taps = 1.0 * p.z.outputs * p.z.window * p.y.outputs * p.y.window * p.x.outputs *
                      p.x.window * static_cast<double>(p.planes.count);
  const auto tasks = static_cast<i64>(
      clamped<double>(taps / kElementsPerTask, 1, static_cast<double>(spans.count())));
  const i64 per_task = ceil_div(spans.count(), tasks);
  cpu::parallel_for(cpu::thread_count(context, tasks, 4 * taps), cpu::Subnormals::kKeep, tasks,
                    [&](i64 task, int /*worker*/) {
                      run(spans, task * per_task, lesser((task + 1) * per_task, spans.count()));
                    });
}

template <class Real>
void run_pool_in(const PoolProblem& p, const Context& context) {
  const bool wide = p.planes.size[0] > (kWideSlot - 1) * kLanes<Real>;
  (wide ? run_pool_by<Real, kWideSlot> : run_pool_by<Real, 1>)(p, context);
}

void run_pool(const PoolProblem& p, const Context& context) {
  (p.type == DType::kFloat64 ? run_pool_in<double> : run_pool_in<float>)(p, context);
}

}  // namespace
}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::layers {

void run_pool_on_cpu(const PoolProblem& problem, const Context& context) {
  TRUEATTN_DISPATCH(run_pool)(problem, context);
}

}  // namespace trueattn::layers
#endif
