// The backward pass: the rows' terms first, then the tasks of the key tiles, then the shared sums.
#include <cmath>
#include <memory>

#include "cpu/attention/attention.h"
#include "cpu/attention/backward_plan.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"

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
void prepare_rows(const Problem& p, const Outputs& saved, const Gradients& gradients,
                  const BackwardPlan<Real>& plan) {
  const BackwardTiles& tiles = plan.tiles;
  // A task takes neighbouring heads, which mostly lie side by side in memory.
  constexpr int kBundle = 4;
  parallel_for(plan.threads, Subnormals::kFlush, ceil_div(plan.units, kBundle) * tiles.row_tiles,
               [&](i64 task, int worker) {
                 const i64 tile = task % tiles.row_tiles;
                 const i64 first_unit = task / tiles.row_tiles * kBundle;
                 for (i64 index = first_unit; index < lesser(plan.units, first_unit + kBundle);
                      ++index) {
                   const Unit unit(p, index);
                   const std::span<const Row> rows =
                       unit.rows(tile * tiles.rows, tiles.rows, plan.buffers[worker].rows);
                   RowTerms<Real>* terms = plan.row_terms + index * plan.rows + tile * tiles.rows;
                   plan.summaries[index * tiles.row_tiles + tile] = summarize(unit, rows);
                   compute_row_terms(unit, saved, gradients, rows, terms);
                   if (plan.d_sinks.wanted())
                     store_sink_terms(unit, rows, terms, plan.d_sinks.target());
                 }
               });
}

// A task waits only for earlier key tiles of its unit and for its key tile in earlier units. Both
// have lower indices, so they have started.
template <class Format, class Real>
void run_tasks(const Problem& p, const Gradients& gradients, const BackwardPlan<Real>& plan) {
  const int key_tiles = plan.tiles.key_tiles;
  const i64 whole = plan.whole_units();
  const i64 bundles = whole / plan.bundle;
  const i64 tasks = bundles + plan.split_units * key_tiles;
  std::uninitialized_value_construct_n(plan.progress, plan.units * key_tiles);
  parallel_for(plan.threads, Subnormals::kFlush, tasks, [&](i64 task, int worker) HWY_ATTR {
    const auto walk = [&](i64 index, i64 tile) {
      const Unit unit(p, index);
      BackwardTask<Format>(unit, gradients, plan, static_cast<int>(tile), worker).run();
    };
    if (task >= bundles)
      return walk(whole + (task - bundles) % plan.split_units, (task - bundles) / plan.split_units);
    for (i64 unit = task * plan.bundle; unit < (task + 1) * plan.bundle; ++unit) {
      for (int tile = 0; tile < key_tiles; ++tile) walk(unit, tile);
    }
  });
}

template <class Format>
void backward_in(const Problem& p, const Outputs& saved, const Gradients& gradients,
                 const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  const BackwardPlan<Real> plan(p, gradients, context, workspace);
  workspace.check_fits();
  advise_huge_pages(context.workspace, workspace.bytes());
  for_each_gradient([&](const InputSpec& spec,
                        const Operand& x) { prepare_to_fill(x, extents_of(p, spec.axes)); },
                    gradients);
  const Problem prepared = plan.bias.prepare(p, context);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias}) sums->clear(context);
  prepare_rows(prepared, saved, gradients, plan);
  run_tasks<Format>(prepared, gradients, plan);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias, &plan.d_sinks})
    sums->finish(context);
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
