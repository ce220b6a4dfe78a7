// The backward pass: the rows' terms first, then the tasks of the key tiles, then the shared sums.
#include <cmath>
#include <memory>

#include "cpu/attention/attention.h"
#include "cpu/attention/backward_plan.h"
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

template <class Real>
HWY_INLINE Real dot(const Line& a, const Line& b, int count) {
  Vec<Real> sums = splat<Real>(0);
  int done = 0;
  if (a.stride == 1 && b.stride == 1) {
    with_stored_type<Real>(a.type, [&]<class Stored>(Stored) HWY_ATTR {
      for (; done + kLanes<Real> <= count; done += kLanes<Real>) {
        sums = hn::MulAdd(load_as<Real>(reinterpret_cast<const Stored*>(a.data) + done),
                          load_as<Real>(reinterpret_cast<const Stored*>(b.data) + done), sums);
      }
    });
  }
  Real sum = hn::ReduceSum(Tag<Real>(), sums);
  for (; done < count; ++done) sum += a.get<Real>(done) * b.get<Real>(done);
  return sum;
}

template <class Real>
void compute_row_terms(const Unit& unit, const Outputs& saved, const Gradients& gradients,
                       std::span<const Row> rows, RowTerms<Real>* terms) {
  const int v_dim = unit.problem.v_dim;
  const LineWalk out(unit.by_query(saved.out), rows, v_dim);
  const LineWalk residue(unit.by_query(saved.out_residue), rows, v_dim);
  const LineWalk d_out(unit.by_query(gradients.d_out), rows, v_dim);
  const Lines stats = unit.by_head(saved.row_stats);
  const Lines d_lse = unit.by_head(gradients.d_lse);
  const bool has_residue = size_of(saved.out.type) == 2;
  for (int i = 0; i < std::ssize(rows); ++i) {
    const Row& row = rows[i];
    RowTerms<Real>& term = terms[i] = {stats[row].get<Real>(0), stats[row].get<Real>(1), 0};
    if (term.shift == -kInfinity<Real>) {
      term.shift = 0;  // Every weight is 0, whatever gradients arrive.
      continue;
    }
    if (row.query < unit.ranges.q_len) {
      const Line gradient = d_out[i];
      term.mean = dot<Real>(gradient, out[i], v_dim);
      if (has_residue) term.mean += dot<Real>(gradient, residue[i], v_dim);
    }
    if (gradients.d_lse.present) term.mean -= d_lse[row].get<Real>();
  }
}

template <class Real>
void store_sink_terms(const Unit& unit, std::span<const Row> rows, const RowTerms<Real>* terms,
                      const Operand& sums) {
  const Lines sinks = unit.by_head(unit.problem.sinks);
  const Lines to = unit.by_head(sums);
  for (size_t i = 0; i < rows.size(); ++i) {
    const Real weight = std::exp((sinks[rows[i]].get<Real>() - terms[i].shift) - terms[i].log_sum);
    to[rows[i]].set(0, -weight * terms[i].mean);
  }
}

template <class Real>
void prepare_rows(const PreparedProblem& p, const Outputs& saved, const Gradients& gradients,
                  const BackwardPlan<Real>& plan) {
  const std::span<const BackwardUnit> units = plan.schedule.units();
  if (units.empty()) return;
  // A task takes one row tile of neighbouring heads, which mostly lie side by side in memory.
  int bundle = 4;
  while (p.kv_heads % bundle != 0) --bundle;
  const auto first_task = [&](i64 n) { return units[n * bundle].first_row_tile / bundle; };
  const i64 tasks = (units.back().first_row_tile + units.back().tiles.row_tiles) / bundle;
  parallel_for(plan.schedule.threads(), Subnormals::kFlush, tasks, [&](i64 task, int worker) {
    const i64 first = last_that_starts_by(task, std::ssize(units) / bundle, first_task);
    const i64 tile = task - first_task(first);
    for (i64 index = first * bundle; index < (first + 1) * bundle; ++index) {
      const Unit unit(p, index);
      const BackwardUnit& at = units[index];
      const i64 first_row = tile * at.tiles.rows;
      const std::span<const Row> rows =
          unit.rows(first_row, at.tiles.rows, plan.buffers[worker].rows);
      RowTerms<Real>* terms = plan.row_terms + at.first_row + first_row;
      plan.summaries[at.first_row_tile + tile] = summarize(unit, rows);
      compute_row_terms(unit, saved, gradients, rows, terms);
      if (plan.d_sinks.wanted()) store_sink_terms(unit, rows, terms, plan.d_sinks.target());
    }
  });
}

template <class Real>
void prepare_key_tiles(const BackwardPlan<Real>& plan) {
  for (const BackwardUnit& unit : plan.schedule.units()) {
    std::uninitialized_value_construct_n(plan.progress + unit.first_key_tile, unit.tiles.key_tiles);
    TileRange* const row_tiles = plan.row_tiles + unit.first_key_tile;
    // A bias's gradient has to pass every tile on, or to clear it.
    const bool visits_all = plan.bias_sums == BiasSums::kByPair;
    std::fill_n(row_tiles, unit.tiles.key_tiles,
                TileRange{0, visits_all ? unit.tiles.row_tiles : 0});
    for (int tile = 0; tile < unit.tiles.row_tiles && !visits_all; ++tile) {
      const TileRange keys = key_tiles_of(plan.summaries[unit.first_row_tile + tile], unit.tiles);
      for (int key_tile = keys.first; key_tile < keys.end; ++key_tile) {
        TileRange& rows = row_tiles[key_tile];
        rows = {rows.end == 0 ? tile : rows.first, tile + 1};
      }
    }
  }
}

template <class Format, class Real>
void run_tasks(const PreparedProblem& p, const Gradients& gradients,
               const BackwardPlan<Real>& plan) {
  const std::span<const BackwardWork> tasks = plan.schedule.tasks();
  parallel_for(plan.schedule.threads(), Subnormals::kFlush, std::ssize(tasks),
               [&](i64 task, int worker) HWY_ATTR {
                 const BackwardWork& work = tasks[task];
                 for (i64 index = work.unit; index < work.unit + work.units; ++index) {
                   const Unit unit(p, index);
                   for (int tile = work.first_tile; tile < work.end_tile; ++tile)
                     BackwardTask<Format>(unit, gradients, plan, tile, worker).run();
                 }
               });
}

template <class Format>
void backward_in(const Problem& given, const Outputs& saved, const Gradients& gradients,
                 const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  BackwardPlan<Real> plan(given, gradients, context, workspace);
  workspace.check_fits();
  advise_huge_pages(context.workspace, workspace.bytes());
  for_each_gradient([&](const InputSpec& spec,
                        const Operand& x) { prepare_to_fill(x, extents_of(given, spec.axes)); },
                    gradients);
  const PreparedProblem p = plan.preparation.run(given, context);
  plan.schedule.make(p, context);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias}) sums->clear(context);
  prepare_rows(p, saved, gradients, plan);
  prepare_key_tiles(plan);
  run_tasks<Format>(p, gradients, plan);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias, &plan.d_sinks})
    sums->finish(p, context);
  plan.preparation.entries.finish(p, gradients);
}

}  // namespace

void run_backward(const Problem& p, const Outputs& saved, const Gradients& gradients,
                  const Context& context) {
  with_format(p.q.type,
              [&]<class Format>(Format) { backward_in<Format>(p, saved, gradients, context); });
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

size_t backward_workspace(const Problem& p, const Outputs& /*saved*/, const Gradients& gradients,
                          const Context& context) {
  return planned_bytes<BackwardPlan>(p, gradients, context);
}

void backward(const Problem& p, const Outputs& saved, const Gradients& gradients,
              const Context& context) {
  const bool is_bfloat16 = p.q.type == DType::kBFloat16;
  TRUEATTN_DISPATCH_PRODUCTS(is_bfloat16, run_backward)(p, saved, gradients, context);
}

}  // namespace trueattn::cpu
#endif
