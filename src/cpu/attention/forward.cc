// The forward pass: a task walks the key tiles for a block of rows, with a running softmax.
#include <cmath>
#include <optional>

#include "cpu/attention/attention.h"
#include "cpu/attention/forward_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/logits-inl.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

// exp(logit - row_max). A row that has seen nothing has row_max = -inf, and -inf less -inf is NaN.
template <class Real>
HWY_INLINE Real decay(Real logit, Real row_max) {
  return logit == -kInfinity<Real> ? 0 : hn::GetLane(bounded_exp(splat(logit - row_max)));
}

template <class Real>
HWY_INLINE void raise_row_max(RowState<Real>& state, Real* values, int v_dim, Real row_max) {
  if (!(row_max > state.row_max)) return;
  const Real before = std::exchange(state.row_max, row_max);
  if (before == -kInfinity<Real>) return;
  const Real factor = decay(before, row_max);
  state.sum *= factor;
  state.weight *= factor;
  for (int e = 0; e < v_dim; e += kLanes<Real>)
    store_as<Real>(load_as<Real>(values + e) * splat(factor), values + e);
}

// Adds the sums over other keys to `into`.
template <class Real>
void merge(const RowSums<Real>& other, int rows, int v_dim, const RowSums<Real>& into) {
  for (int row = 0; row < rows; ++row) {
    RowState<Real>& state = into.states[row];
    const RowState<Real>& added = other.states[row];
    raise_row_max(state, into.values[row], v_dim, added.row_max);
    const Real factor = decay(added.row_max, state.row_max);
    state.sum += factor * added.sum;
    state.weight += factor * added.weight;
    add_scaled(other.values[row], factor, v_dim, into.values[row]);
  }
}

template <class Real>
void write_residue(Real* values, Real factor, int v_dim, const Line& out, const Line& residue) {
  // A piece at a time, as the widest head would take too much of a caller's stack.
  constexpr int kPiece = 512;
  std::array<Real, kPiece> rounded;
  for (int first = 0; first < v_dim; first += kPiece) {
    const int count = lesser(v_dim - first, kPiece);
    load_row(out.at(first), out.type, out.stride, count, rounded.data());
    for (int e = 0; e < count; e += kLanes<Real>) {
      Real* const at = values + first + e;
      store_as<Real>(load_as<Real>(at) * splat(factor) - load_as<Real>(&rounded[e]), at);
    }
  }
  store_row<Real>(values, 1, v_dim, residue.data, residue.type, residue.stride);
}

// Brings in the sink, normalises and stores.
template <class Real>
void write_rows(const Unit& unit, const Outputs& outputs, std::span<const Row> rows,
                const RowSums<Real>& sums) {
  const Problem& p = unit.problem;
  const Lines sinks = unit.by_head(p.sinks);
  const LineWalk out(unit.by_query(outputs.out), rows, p.v_dim);
  const LineWalk residue(unit.by_query(outputs.out_residue), rows, p.v_dim);
  const Lines lse = unit.by_head(outputs.lse);
  const Lines stats = unit.by_head(outputs.row_stats);
  for (int i = 0; i < std::ssize(rows); ++i) {
    const Row& row = rows[i];
    RowState<Real>& state = sums.states[i];
    Real* values = sums.values[i];
    if (p.sinks.present) {
      const Real sink = sinks[row].get<Real>();
      raise_row_max(state, values, p.v_dim, sink);
      state.sum += decay(sink, state.row_max);
      state.weight += decay(sink, state.row_max);
    }
    const Real factor = state.sum == 0 ? 0 : static_cast<Real>(p.keep_scale) / state.weight;
    if (state.sum == 0)
      std::fill_n(values, p.v_dim, 0);  // Other rows' NaN values may have come in.
    const Line line = out[i];
    store_row(values, factor, p.v_dim, line.data, line.type, line.stride);
    if (outputs.out_residue.present) write_residue(values, factor, p.v_dim, line, residue[i]);
    const Real log_sum = state.sum == 0 ? 0 : std::log(state.sum);
    if (outputs.lse.present) lse[row].set(0, state.row_max + log_sum);
    if (outputs.row_stats.present) {
      stats[row].set(0, state.row_max);
      stats[row].set(1, log_sum);
    }
  }
}

// A block of a unit's rows on its way through the key tiles.
template <class Format>
class RowBlock {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  RowBlock(const Unit& unit, const ForwardBuffers<Real>& buffers, std::span<const Row> rows,
           Matrix<Real> q, const RowSums<Real>& sums)
      : p_(unit.problem),
        unit_(unit),
        buffers_(buffers),
        rows_(unit.without_padding(rows)),
        q_(q),
        sums_(sums) {
    std::fill_n(sums.states, rows.size(), RowState<Real>{-kInfinity<Real>, 0, 0});
    sums.values.clear(std::ssize(rows));
    for (int strip = 0; strip < strips(); ++strip) {
      summaries_[strip] = summarize(unit_, rows_of(strip));
      all_rows_.add(summaries_[strip].ranges.any);
    }
    pack_rows<Format>(unit_.by_query(p_.q), rows_, p_.dim, q_);
  }

  const Unit& unit() const { return unit_; }
  const RowSums<Real>& sums() const { return sums_; }
  KeyRange visible_keys() const { return all_rows_.any; }

  void attend(int first_key, int keys) {
    const KeyTile tile(unit_, first_key, keys, kGrain);
    TileDropout dropout(unit_, tile);
    PrefetchQueue queue;
    Matrix<Real> v;
    for (int strip = 0; strip < strips(); ++strip) {
      const std::span<const Row> rows = rows_of(strip);
      const Columns columns = tile.visible_columns(summaries_[strip], rows);
      if (columns.empty()) continue;
      if (v.data == nullptr) v = pack(tile);
      const int count = static_cast<int>(rows.size());
      const RowSums<Real> sums = sums_.from(i64{strip} * kStripRows);
      TileLogits<Real> logits(unit_, tile, columns);
      queue.clear();
      logits.queue_reads(rows, queue);
      matmul<Format>(q_.from(i64{strip} * kStripRows), buffers_.k.from(0, columns.begin),
                     buffers_.scores, {count, columns.width(), p_.dim}, Result::kOverwrite,
                     queue.unless_empty());
      p_.has_dropout() ? weigh<true>(rows, columns, logits, dropout, sums)
                       : weigh<false>(rows, columns, logits, dropout, sums);
      matmul<Format>(buffers_.scores, v.from(columns.begin / Format::kDepth), sums.values,
                     {count, p_.v_dim, columns.keys}, Result::kAdd);
    }
  }

 private:
  int strips() const { return static_cast<int>(ceil_div(std::ssize(rows_), kStripRows)); }

  std::span<const Row> rows_of(int strip) const {
    const std::span<const Row> rest = rows_.subspan(size_t{kStripRows} * strip);
    return rest.first(lesser<size_t>(rest.size(), kStripRows));
  }

  // Returns the values.
  Matrix<Real> pack(const KeyTile& tile) const {
    const KeyRun keys{tile.first(), tile.count()};
    pack_keys_transposed<Format>({unit_.by_key(p_.k), keys, p_.dim}, keys.count, buffers_.staging,
                                 buffers_.k);
    pack_keys<Format>({unit_.by_key(p_.v), keys, p_.v_dim}, 0, keys.count, buffers_.v);
    return Format::across(buffers_.v, tile.count(), p_.v_dim, buffers_.v_across);
  }

  // Turns the dot products into weights, in place and in the product's format.
  template <bool kDropout>
  HWY_NOINLINE void weigh(std::span<const Row> rows, const Columns& columns,
                          TileLogits<Real>& logits, TileDropout& dropout,
                          const RowSums<Real>& sums) const {
    const Tag<Real> d;
    // Dividing by the sum of the rounded weights keeps the output a true mean of the values, which
    // the backward pass relies on where they are all much alike.
    constexpr bool kSumRounded = Format::kDepth == 2 && !kDropout;
    const int width = columns.width();
    // Each row's maximum is found one row early, so that nothing waits for it.
    V row_max = logits.compute(rows[0], buffers_.scores[0], nullptr);
    for (int i = 0; i < std::ssize(rows); ++i) {
      raise_row_max(sums.states[i], sums.values[i], p_.v_dim, hn::ReduceMax(d, row_max));
      if (i + 1 < std::ssize(rows))
        row_max = logits.compute(rows[i + 1], buffers_.scores[i + 1], nullptr);
      Real* x = buffers_.scores[i];
      RowState<Real>& state = sums.states[i];
      const V shift = splat(state.row_max == -kInfinity<Real> ? 0 : state.row_max);
      TileDropout::RowMask<Real> mask{};
      if constexpr (kDropout) mask = dropout.row_mask<Real>(rows[i], columns);
      V sum = hn::Zero(d);
      V rounded_sum = hn::Zero(d);
      for (int j = 0; j < width; j += 2 * kWidth) {
        V first = bounded_exp(load_as<Real>(x + j) - shift);
        V second = bounded_exp(load_as<Real>(x + j + kWidth) - shift);
        sum = sum + (first + second);
        if constexpr (kDropout) {
          first = hn::IfThenZeroElse(mask.dropped(j), first);
          second = hn::IfThenZeroElse(mask.dropped(j + kWidth), second);
        }
        if constexpr (Format::kDepth == 2) {
          const V pairs = Format::round(first, second);
          store_as<Real>(pairs, x + j / 2);
          if (kSumRounded) rounded_sum = Format::multiply_add(pairs, Format::ones(), rounded_sum);
        } else {
          store_as<Real>(first, x + j);
          store_as<Real>(second, x + j + kWidth);
        }
      }
      const Real total = hn::ReduceSum(d, sum);
      state.sum += total;
      state.weight += kSumRounded ? hn::ReduceSum(d, rounded_sum) : total;
    }
  }

  const Problem& p_;
  Unit unit_;
  const ForwardBuffers<Real>& buffers_;
  std::span<const Row> rows_;
  Matrix<Real> q_;
  RowSums<Real> sums_;
  RangeSummary all_rows_;
  std::array<RowsSummary, kMaxStrips> summaries_;
};

template <class Format, class Real>
void run_task(const Problem& p, const Outputs& outputs, const ForwardPlan<Real>& plan, i64 index,
              int worker) {
  const ForwardTiles& tiles = plan.tiles;
  const ForwardBuffers<Real>& buffers = plan.buffers[worker];
  const ForwardTask task = plan.task(index);
  const std::span<const Row> rows =
      Unit(p, task.unit).rows(task.first_row, plan.block_rows, buffers.rows);
  std::array<std::optional<RowBlock<Format>>, kMaxBundle> blocks;
  for (int i = 0; i < plan.bundle; ++i) {
    const i64 row = i64{i} * plan.block_rows;
    blocks[i].emplace(Unit(p, task.unit + i), buffers, rows, buffers.q.from(row),
                      tiles.splits > 1 ? plan.partial_sums_of(task.unit + i, task.split)
                                       : buffers.sums.from(row));
  }
  const KeyRange visible = blocks[0]->visible_keys();
  const int begin = greater(task.split * tiles.split_keys, visible.begin / tiles.keys * tiles.keys);
  const int end = lesser((task.split + 1) * tiles.split_keys, visible.end);
  for (int first = begin; first < end; first += tiles.keys) {
    for (int i = 0; i < plan.bundle; ++i) blocks[i]->attend(first, tiles.keys);
  }
  for (int i = 0; i < plan.bundle && tiles.splits == 1; ++i)
    write_rows(blocks[i]->unit(), outputs, rows, blocks[i]->sums());
}

template <class Real>
void merge_splits(const Unit& unit, const Outputs& outputs, const ForwardPlan<Real>& plan,
                  int worker) {
  const RowSums<Real> sums = plan.partial_sums_of(unit.index, 0);
  for (int split = 1; split < plan.tiles.splits; ++split) {
    merge(plan.partial_sums_of(unit.index, split), plan.block_rows, unit.problem.v_dim, sums);
  }
  write_rows(unit, outputs, unit.rows(0, plan.block_rows, plan.buffers[worker].rows), sums);
}

template <class Format>
void forward_in(const Problem& p, const Outputs& outputs, const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  const ForwardPlan<Real> plan(p, context, workspace);
  workspace.check_fits();
  if (plan.tasks == 0) return;
  const Problem prepared = plan.bias.prepare(p, context);
  for (const Operand& x : {outputs.out, outputs.out_residue})
    prepare_to_fill(x, extents_of(p, "THE"));
  parallel_for(plan.threads, Subnormals::kFlush, plan.tasks, [&](i64 task, int worker) {
    run_task<Format>(prepared, outputs, plan, task, worker);
  });
  if (plan.tiles.splits == 1) return;
  parallel_for(plan.threads, Subnormals::kFlush, unit_count(p),
               [&](i64 unit, int worker) { merge_splits(Unit(p, unit), outputs, plan, worker); });
}

}  // namespace

void run_forward(const Problem& p, const Outputs& outputs, const Context& context) {
  with_format(p.q.type, [&]<class Format>(Format) { forward_in<Format>(p, outputs, context); });
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

size_t forward_workspace(const Problem& p, const Outputs& /*outputs*/, const Context& context) {
  return planned_bytes<ForwardPlan>(p, context);
}

void forward(const Problem& p, const Outputs& outputs, const Context& context) {
  TRUEATTN_DISPATCH_PRODUCTS(p.q.type == DType::kBFloat16, run_forward)(p, outputs, context);
}

}  // namespace trueattn::cpu
#endif
