// The backward pass and its tangent: the rows' terms first, then the tasks of the key tiles, then
// the shared sums.
#include <cmath>
#include <memory>

#include "cpu/attention/attention.h"
#include "cpu/attention/backward_plan.h"
#include "cpu/attention/row_statistics.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "formulas/attention/sequences.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/backward_task-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

// Adds the products of each row's two lines to the lanes of its vector.
template <class Real>
HWY_NOINLINE void add_products(const Lines& left, const Lines& right, std::span<const Row> rows,
                               int columns, Vec<Real>* sums) {
  const LineList rights(right, rows, columns);
  const int whole = left.first.stride == 1 && right.first.stride == 1 ? columns & -kLanes<Real> : 0;
  for_each_line<Real>(
      LineList(left, rows, columns), 0,
      rights.count(), [=](int i, const Line& a) HWY_ATTR __attribute__((always_inline)) {
        const Line b = rights[i];
        Vec<Real> sum = sums[i];
        with_stored_type<Real>(a.type, [&]<class Stored>(Stored) HWY_ATTR {
          for (int j = 0; j < whole; j += kLanes<Real>) {
            sum = hn::MulAdd(load_as<Real>(reinterpret_cast<const Stored*>(a.data) + j),
                             load_as<Real>(reinterpret_cast<const Stored*>(b.data) + j), sum);
          }
        });
        if (whole < columns) {
          Real rest = 0;
          for (int j = whole; j < columns; ++j) rest += a.get<Real>(j) * b.get<Real>(j);
          sum = sum + hn::IfThenElseZero(hn::FirstN(Tag<Real>(), 1), splat(rest));
        }
        sums[i] = sum;
      });
}

// A gradient of the output, or of its tangent, and that output before it was rounded.
struct OutputProduct {
  const Operand &gradient, &out, &residue;
};

// Calls put(i, x), with x the sum of the products on row i, less `d_lse`.
template <class Real, class Put>
void compute_means(const Unit& unit, std::initializer_list<OutputProduct> products,
                   const Operand& d_lse, std::span<const Row> rows, const Put& put) {
  constexpr size_t kWidth = kLanes<Real>;
  const Lines of_lse = unit.by_head(d_lse);
  for (size_t first = 0; first < rows.size(); first += kWidth) {
    const auto group = rows.subspan(first, lesser(kWidth, rows.size() - first));
    const auto real = unit.without_padding(group);
    Vec<Real> sums[kWidth];
    for (Vec<Real>& sum : sums) sum = splat<Real>(0);
    for (const auto& [gradient, out, residue] : products) {
      if (!gradient.present) continue;
      add_products<Real>(unit.by_query(gradient), unit.by_query(out), real, unit.problem.v_dim,
                         sums);
      if (size_of(out.type) == 2)
        add_products<Real>(unit.by_query(gradient), unit.by_query(residue), real,
                           unit.problem.v_dim, sums);
    }
    std::array<Real, kWidth> means;
    store_as<Real>(sum_of_each(sums, static_cast<int>(group.size())), means.data());
    for (size_t i = 0; i < group.size(); ++i)
      put(first + i, d_lse.present ? means[i] - of_lse[group[i]].get<Real>() : means[i]);
  }
}

// Every weight of a row that saw nothing is 0, whatever gradients arrive.
template <class Real>
void compute_row_terms(const Unit& unit, const Outputs& saved, const Gradients& gradients,
                       std::span<const Row> rows, RowTerms<Real>* terms) {
  const Lines stats = unit.by_head(saved.row_stats);
  compute_means<Real>(unit, {{gradients.d_out, saved.out, saved.out_residue}}, gradients.d_lse,
                      rows, [&](size_t i, Real mean) {
                        const auto own = RowStatistics<Real>::of(stats[rows[i]]);
                        terms[i] = {own.shift, own.log_sum, own.has_logits ? mean : 0};
                      });
}

template <class Real>
void compute_row_tangents(const Unit& unit, const Outputs& saved, const Gradients& gradients,
                          const Tangents& t, std::span<const Row> rows,
                          RowTangents<Real>* tangents) {
  const Lines t_lse = unit.by_head(t.t_lse);
  compute_means<Real>(
      unit,
      {{gradients.d_out, t.t_out, t.t_out_residue}, {t.t_d_out, saved.out, saved.out_residue}},
      t.t_d_lse, rows, [&](size_t i, Real mean) {
        tangents[i] = {t_lse[rows[i]].get<Real>(), mean};
      });
}

template <class Real>
void store_sink_terms(const Unit& unit, std::span<const Row> rows, const BackwardPlan<Real>& plan,
                      i64 first_row) {
  const Lines sinks = unit.by_head(unit.problem.sinks);
  const Lines to = unit.by_head(plan.d_sinks.target());
  for (int i = 0; i < std::ssize(rows); ++i) {
    const auto [shift, log_sum, mean] = plan.row_terms[first_row + i];
    const Real weight =
        RowStatistics<Real>{shift, log_sum, true}.weight_of(sinks[rows[i]].get<Real>());
    if (plan.direction == nullptr) {
      to[rows[i]].set(0, -weight * mean);
      continue;
    }
    const Operand& t_sinks = plan.direction->t_sinks;
    const Real t_sink = t_sinks.present ? unit.by_head(t_sinks)[rows[i]].get<Real>() : 0;
    const RowTangents<Real>& t = plan.row_tangents[first_row + i];
    to[rows[i]].set(0, sink_gradient_tangent(weight, t_sink - t.lse, mean, t.mean));
  }
}

template <class Real>
void prepare_row_tile(const Unit& unit, const Outputs& saved, const Gradients& gradients,
                      const BackwardPlan<Real>& plan, i64 tile, int worker) {
  const BackwardUnit& at = plan.schedule.units()[unit.index];
  const i64 first_row = tile * at.tiles.rows;
  const std::span<const Row> rows = unit.rows(first_row, at.tiles.rows, plan.buffers[worker].rows);
  const i64 place = at.first_row + first_row;
  plan.summaries[at.first_row_tile + tile] = summarize(unit, rows);
  compute_row_terms(unit, saved, gradients, rows, plan.row_terms + place);
  if (plan.direction != nullptr)
    compute_row_tangents(unit, saved, gradients, *plan.direction, rows, plan.row_tangents + place);
  if (plan.d_sinks.wanted()) store_sink_terms(unit, rows, plan, place);
}

// Needs the summaries of the unit's rows.
template <class Real>
void find_row_tiles(const BackwardPlan<Real>& plan, const BackwardUnit& unit) {
  TileRange* const row_tiles = plan.row_tiles + unit.first_key_tile;
  // A gradient by pair has to pass every tile on, or to clear it.
  const bool visits_all = plan.bias_sums == BiasSums::kByPair || plan.shared_pairs.size() > 0;
  std::fill_n(row_tiles, unit.tiles.key_tiles, TileRange{0, visits_all ? unit.tiles.row_tiles : 0});
  for (int tile = 0; tile < unit.tiles.row_tiles && !visits_all; ++tile) {
    const TileRange keys = key_tiles_of(plan.summaries[unit.first_row_tile + tile], unit.tiles);
    for (int key_tile = keys.first; key_tile < keys.end; ++key_tile) {
      TileRange& rows = row_tiles[key_tile];
      rows = {rows.end == 0 ? tile : rows.first, tile + 1};
    }
  }
}

// The others are prepared by their own task, which then finds their rows in its cache.
template <class Real>
void prepare_split_units(const PreparedProblem& p, const Outputs& saved, const Gradients& gradients,
                         const BackwardPlan<Real>& plan) {
  const std::span<const BackwardUnit> units = plan.schedule.units();
  const std::span<const SplitUnit> split = plan.schedule.split_units();
  if (split.empty()) return;
  const i64 tasks = split.back().first_task + units[split.back().unit].tiles.row_tiles;
  parallel_for(
      plan.schedule.tickets().threads, Subnormals::kFlush, tasks, [&](i64 task, int worker) {
        const SplitUnit& own = split[last_that_starts_by(
            task, std::ssize(split), [&](i64 n) { return split[n].first_task; })];
        prepare_row_tile(Unit(p, own.unit), saved, gradients, plan, task - own.first_task, worker);
      });
  for (const SplitUnit& own : split) find_row_tiles(plan, units[own.unit]);
}

// A bound on the pairs of a row and a key that some work has in a unit.
template <class Real>
double pairs_in(const BackwardPlan<Real>& plan, const BackwardUnit& unit,
                const BackwardWork& work) {
  double tiles = 0;
  for (int key_tile = work.first_tile; key_tile < work.end_tile; ++key_tile) {
    const TileRange rows = plan.row_tiles[unit.first_key_tile + key_tile];
    tiles += rows.end - rows.first;
  }
  return tiles * unit.tiles.rows * unit.tiles.keys;
}

// What the task of a unit's key tile reads first.
void enqueue_start(PrefetchQueue& queue, const Unit& unit, const Outputs& saved,
                   const Gradients& gradients, const BackwardUnit& at, int key_tile) {
  const Problem& p = unit.problem;
  if (!at.is_split) {
    const TokenSpan queries{0, unit.ranges.q_len};
    for (const Operand* x : {&saved.out, &saved.out_residue, &gradients.d_out}) {
      if (x->present) enqueue(queue, unit.by_query(*x), unit.group, queries, p.v_dim);
    }
    enqueue(queue, unit.by_head(saved.row_stats), unit.group, queries, 2);
  }
  enqueue_keys(queue, unit, 1, {key_tile * at.tiles.keys, at.tiles.keys});
  if (at.tiles.row_tiles == 0) return;
  enqueue(queue, unit.by_query(p.q), unit.group,
          unit.queries_of(i64{at.tiles.row_tiles - 1} * at.tiles.rows, at.tiles.rows), p.dim);
}

template <class Format, class Real>
void run_task(const PreparedProblem& p, const Outputs& saved, const Gradients& gradients,
              const BackwardPlan<Real>& plan, i64 task, int worker) {
  const std::span<const BackwardUnit> units = plan.schedule.units();
  const std::span<const BackwardWork> tasks = plan.schedule.tasks();
  const BackwardWork& work = tasks[task];
  PrefetchQueue queue;
  const auto fetch = [&](i64 unit, int key_tile) {
    enqueue_start(queue, Unit(p, unit), saved, gradients, units[unit], key_tile);
  };
  for (i64 index = work.unit; index < work.unit + work.units; ++index) {
    queue.clear();
    const i64 next = plan.schedule.tickets().likely_after(task);
    if (plan.fetches && index + 1 < work.unit + work.units) {
      fetch(index + 1, 0);
    } else if (plan.fetches && next < std::ssize(tasks)) {
      fetch(tasks[next].unit, tasks[next].first_tile);
    }
    const Unit unit(p, index, worker);
    if (!units[index].is_split) {
      for (int tile = 0; tile < units[index].tiles.row_tiles; ++tile)
        prepare_row_tile(unit, saved, gradients, plan, tile, worker);
      find_row_tiles(plan, units[index]);
    }
    if (plan.fetches)
      queue.spread_over(kPrefetchShare * multiply_adds(p, pairs_in(plan, units[index], work)));
    for (int tile = work.first_tile; tile < work.end_tile; ++tile)
      BackwardTask<Format>(unit, gradients, plan, tile, worker, &queue).run();
  }
}

template <class Format>
void backward_in(const Problem& given, const Outputs& saved, const Derivatives& derivatives,
                 const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  const Gradients& gradients = *derivatives.gradients;
  BackwardPlan<Real> plan(given, derivatives, context, workspace);
  workspace.check_fits();
  advise_huge_pages(context.workspace, workspace.bytes());
  for_each_gradient([&](const InputSpec& spec,
                        const Operand& x) { prepare_to_fill(x, extents_of(given, spec.axes)); },
                    gradients);
  const PreparedProblem p = plan.prepare(given, gradients, context);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias, &plan.d_slopes})
    sums->clear(context);
  std::uninitialized_value_construct_n(plan.progress, plan.schedule.key_tiles());
  prepare_split_units(p, saved, gradients, plan);
  parallel_for(plan.schedule.tickets(), Subnormals::kFlush, [&](i64 task, int worker) {
    run_task<Format>(p, saved, gradients, plan, task, worker);
  });
  for (const GradientSums* sums :
       {&plan.d_k, &plan.d_v, &plan.d_bias, &plan.d_sinks, &plan.d_slopes})
    sums->finish(p, context);
  if (p.compiled != nullptr) p.compiled->finish(p);
  plan.preparation.entries.finish(p, gradients);
}

}  // namespace

void run_backward(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
                  const Context& context) {
  with_format(p.q.type,
              [&]<class Format>(Format) { backward_in<Format>(p, saved, derivatives, context); });
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

size_t backward_workspace(const Problem& p, const Outputs& /*saved*/,
                          const Derivatives& derivatives, const Context& context) {
  return planned_bytes<BackwardPlan>(p, derivatives, context);
}

void backward(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
              const Context& context) {
  const bool is_bfloat16 = p.q.type == DType::kBFloat16;
  TRUEATTN_DISPATCH_PRODUCTS(is_bfloat16, run_backward)(p, saved, derivatives, context);
}

}  // namespace trueattn::cpu
#endif
