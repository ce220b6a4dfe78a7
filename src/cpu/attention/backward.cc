// The backward pass: the rows' terms first, then the tasks of the key tiles, then the shared sums.
#include <cmath>
#include <memory>

#include "cpu/attention/attention.h"
#include "cpu/attention/backward_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/backward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/backward_task-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

template <class Real>
Real dot(const Line& a, const Line& b, int count) {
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
  const Lines out = unit.by_query(saved.out);
  const Lines residue = unit.by_query(saved.out_residue);
  const Lines d_out = unit.by_query(gradients.d_out);
  const Lines stats = unit.by_head(saved.row_stats);
  const Lines d_lse = unit.by_head(gradients.d_lse);
  const bool has_residue = size_of(saved.out.type) == 2;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kLinesAhead < rows.size()) {
      prefetch_line(d_out[rows[i + kLinesAhead]], v_dim);
      prefetch_line(out[rows[i + kLinesAhead]], v_dim);
      if (has_residue) prefetch_line(residue[rows[i + kLinesAhead]], v_dim);
    }
    const Row& row = rows[i];
    RowTerms<Real>& term = terms[i] = {stats[row].get<Real>(0), stats[row].get<Real>(1), 0};
    if (term.shift == -kInfinity<Real>) {
      term.shift = 0;  // Every weight is 0, whatever gradients arrive.
      continue;
    }
    if (row.query < unit.ranges.q_len) {
      term.mean = dot<Real>(d_out[row], out[row], v_dim);
      if (has_residue) term.mean += dot<Real>(d_out[row], residue[row], v_dim);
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
  parallel_for(plan.threads, Subnormals::kFlush, plan.units * tiles.row_tiles,
               [&](i64 task, int worker) HWY_ATTR {
                 const Unit unit(p, task / tiles.row_tiles);
                 const i64 first = task % tiles.row_tiles * tiles.rows;
                 const std::span<const Row> rows =
                     unit.rows(first, tiles.rows, plan.buffers[worker].rows);
                 RowTerms<Real>* terms = plan.row_terms + unit.index * plan.rows + first;
                 plan.summaries[task] = summarize(unit, rows);
                 compute_row_terms(unit, saved, gradients, rows, terms);
                 if (plan.d_sinks.wanted())
                   store_sink_terms(unit, rows, terms, plan.d_sinks.target());
               });
}

// A task waits only for earlier key tiles of its unit and for its key tile in earlier units. Both
// have lower indices, so they have started.
template <class Format, class Real>
void run_tasks(const Problem& p, const Gradients& gradients, const BackwardPlan<Real>& plan) {
  const int key_tiles = plan.tiles.key_tiles;
  const i64 whole = plan.whole_units();
  std::uninitialized_value_construct_n(plan.progress, plan.units * key_tiles);
  parallel_for(
      plan.threads, Subnormals::kFlush, whole + plan.split_units * key_tiles,
      [&](i64 task, int worker) HWY_ATTR {
        const Unit unit(p, task < whole ? task : whole + (task - whole) % plan.split_units);
        const int first = task < whole ? 0 : static_cast<int>((task - whole) / plan.split_units);
        for (int tile = first; tile < (task < whole ? key_tiles : first + 1); ++tile) {
          BackwardTask<Format>(unit, gradients, plan, tile, worker).run();
        }
      });
}

template <class Real>
void backward_in(const Problem& p, const Outputs& saved, const Gradients& gradients,
                 const Context& context) {
  Workspace workspace(context);
  const BackwardPlan<Real> plan(p, gradients, context, workspace);
  workspace.check_fits();
  const Problem prepared = plan.bias.prepare(p, context);
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias}) sums->clear(context);
  prepare_rows(prepared, saved, gradients, plan);
  with_format<Real>(p.q.type,
                    [&]<class Format>(Format) { run_tasks<Format>(prepared, gradients, plan); });
  for (const GradientSums* sums : {&plan.d_k, &plan.d_v, &plan.d_bias, &plan.d_sinks})
    sums->finish(context);
}

}  // namespace

void run_backward(const Problem& p, const Outputs& saved, const Gradients& gradients,
                  const Context& context) {
  p.q.type == DType::kFloat64 ? backward_in<double>(p, saved, gradients, context)
                              : backward_in<float>(p, saved, gradients, context);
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
  TRUEATTN_DISPATCH(run_backward)(p, saved, gradients, context);
}

}  // namespace trueattn::cpu
#endif
