// The forward pass: a task walks the key tiles for a block of rows, with a running softmax.
#include <cmath>
#include <optional>

#include "cpu/attention/attention.h"
#include "cpu/attention/forward_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/few_rows-inl.h"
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

template <class Real>
void clear_states(const RowSums<Real>& sums, i64 rows) {
  std::fill_n(sums.states, rows, RowState<Real>{-kInfinity<Real>, 0, 0});
}

// Totals are doubles, so that their error does not grow with the number of chunks. The values of a
// row whose sum is 0 may hold anything, on either side.
template <class Real>
HWY_NOINLINE void add_chunk(const RowSums<Real>& chunk, i64 rows, int v_dim,
                            const RowSums<double>& totals) {
  for (i64 row = 0; row < rows; ++row) {
    const RowState<Real>& added = chunk.states[row];
    RowState<double>& total = totals.states[row];
    if (added.sum == 0) continue;
    const Real* const from = chunk.values[row];
    double* const to = totals.values[row];
    if (total.sum == 0) {
      total = {added.row_max, added.sum, added.weight};
      for (int e = 0; e < v_dim; e += kLanes<double>)
        store_as<double>(load_as<double>(from + e), to + e);
      continue;
    }
    const auto before = static_cast<Real>(total.row_max);
    const bool rises = added.row_max > before;
    const double factor = rises ? decay(before, added.row_max) : decay(added.row_max, before);
    const double of_total = rises ? factor : 1;
    const double of_chunk = rises ? 1 : factor;
    total = {rises ? added.row_max : before, total.sum * of_total + added.sum * of_chunk,
             total.weight * of_total + added.weight * of_chunk};
    for (int e = 0; e < v_dim; e += kLanes<double>) {
      store_as<double>(hn::MulAdd(load_as<double>(to + e), splat(of_total),
                                  load_as<double>(from + e) * splat(of_chunk)),
                       to + e);
    }
  }
}

// A row that saw a single chunk gets that chunk's sums back exactly.
template <class Real>
void round_totals(const RowSums<double>& totals, i64 rows, int v_dim, const RowSums<Real>& sums) {
  for (i64 row = 0; row < rows; ++row) {
    const RowState<double>& total = totals.states[row];
    sums.states[row] = {static_cast<Real>(total.row_max), static_cast<Real>(total.sum),
                        static_cast<Real>(total.weight)};
    for (int e = 0; e < v_dim; e += kLanes<double>)
      store_as<double>(load_as<double>(totals.values[row] + e), sums.values[row] + e);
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
    if (state.sum == 0) std::fill_n(values, p.v_dim, 0);  // Other rows' NaN may have come in.
    if (p.sinks.present) {
      const Real sink = sinks[row].get<Real>();
      raise_row_max(state, values, p.v_dim, sink);
      state.sum += decay(sink, state.row_max);
      state.weight += decay(sink, state.row_max);
    }
    const Real factor = state.sum == 0 ? 0 : static_cast<Real>(p.keep_scale) / state.weight;
    const Line line = out[i];
    store_row(values, factor, p.v_dim, line.data, line.type, line.stride);
    if (outputs.out_residue.present) write_residue(values, factor, p.v_dim, line, residue[i]);
    if (!outputs.lse.present && !outputs.row_stats.present) continue;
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
    for (int strip = 0; strip < strips(); ++strip) {
      summaries_[strip] = summarize(unit_, rows_of(strip));
      all_rows_.add(summaries_[strip].ranges.any);
    }
    pack_rows<Format>(unit_.by_query(p_.q), rows_, p_.dim, q_);
  }

  const Unit& unit() const { return unit_; }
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
                     buffers_.scores, {count, columns.keys, p_.dim}, Result::kOverwrite,
                     queue.unless_empty());
      weigh(rows, columns, logits, dropout, buffers_.scores, sums);
      matmul<Format>(buffers_.scores, v.from(columns.begin / Format::kDepth), sums.values,
                     {count, p_.v_dim, columns.keys}, Result::kAdd);
    }
  }

  // The same for a bundle of blocks with few rows, whose queries lie one block after another.
  static void attend_together(std::span<std::optional<RowBlock>> blocks, int first_key, int keys,
                              int end_key) {
    const RowBlock& leader = *blocks[0];
    const Problem& p = leader.p_;
    const ForwardBuffers<Real>& buffers = leader.buffers_;
    const std::span<const Row> rows = leader.rows_;
    const int count = static_cast<int>(rows.size());
    std::array<std::optional<KeyTile>, kMaxBundle> tiles;
    std::array<Columns, kMaxBundle> all_columns;
    const std::span<Columns> columns(all_columns.data(), blocks.size());
    for (size_t i = 0; i < blocks.size(); ++i) {
      tiles[i].emplace(blocks[i]->unit_, first_key, keys, kGrain);
      columns[i] = tiles[i]->visible_columns(leader.summaries_[0], rows);
    }
    const KeyStream k{leader.unit_, p.k, p.pages.k_stride, first_key, tiles[0]->count()};
    const KeyStream v{leader.unit_, p.v, p.pages.v_stride, first_key, k.count};
    const KeyStream next_k{leader.unit_, p.k, p.pages.k_stride, first_key + keys,
                           clamped(end_key - first_key - keys, 0, keys)};
    multiply_by_keys<Format>(
        {k, v, count, columns, leader.q_, buffers.scores, buffers.staging.data});
    for (size_t i = 0; i < blocks.size(); ++i) {
      if (columns[i].empty()) continue;
      const RowBlock& block = *blocks[i];
      TileDropout dropout(block.unit_, *tiles[i]);
      TileLogits<Real> logits(block.unit_, *tiles[i], columns[i]);
      block.weigh(rows, columns[i], logits, dropout, buffers.scores.from(i * count), block.sums_);
    }
    buffers.tile_values.clear(std::ssize(blocks) * count);
    multiply_by_values<Format>(
        {v, next_k, count, columns, buffers.scores, buffers.tile_values, buffers.staging.data});
    for (size_t i = 0; i < blocks.size(); ++i) {
      for (int row = 0; row < count; ++row)
        add_scaled<Real>(buffers.tile_values[i * count + row], 1, p.v_dim,
                         blocks[i]->sums_.values[row]);
    }
  }

  int real_rows() const { return static_cast<int>(rows_.size()); }

 private:
  int strips() const { return static_cast<int>(ceil_div(std::ssize(rows_), kStripRows)); }

  std::span<const Row> rows_of(int strip) const {
    const std::span<const Row> rest = rows_.subspan(size_t{kStripRows} * strip);
    return rest.first(lesser<size_t>(rest.size(), kStripRows));
  }

  // Returns the values.
  Matrix<Real> pack(const KeyTile& tile) const {
    pack_keys_transposed<Format>(KeyLines::of_keys(unit_, tile).walk(p_.dim), tile.count(),
                                 buffers_.staging, buffers_.k);
    pack_keys<Format>(KeyLines::of_values(unit_, tile).walk(p_.v_dim), 0, tile.count(), buffers_.v);
    return Format::across(buffers_.v, tile.count(), p_.v_dim, buffers_.v_across);
  }

  // Turns the dot products into weights, in place and in the product's format.
  void weigh(std::span<const Row> rows, const Columns& columns, TileLogits<Real>& logits,
             TileDropout& dropout, Matrix<Real> scores, const RowSums<Real>& sums) const {
    p_.has_dropout() ? weigh_rows<true>(rows, columns, logits, dropout, scores, sums)
                     : weigh_rows<false>(rows, columns, logits, dropout, scores, sums);
  }

  template <bool kDropout>
  HWY_NOINLINE void weigh_rows(std::span<const Row> rows, const Columns& columns,
                               TileLogits<Real>& logits, TileDropout& dropout, Matrix<Real> scores,
                               const RowSums<Real>& sums) const {
    const Tag<Real> d;
    // Dividing by the sum of the rounded weights keeps the output a true mean of the values, which
    // the backward pass relies on where they are all much alike.
    constexpr bool kSumRounded = Format::kDepth == 2 && !kDropout;
    const int width = columns.width();
    // Each row's maximum is found one row early, so that nothing waits for it.
    V row_max = logits.compute(rows[0], scores[0], nullptr);
    for (int i = 0; i < std::ssize(rows); ++i) {
      raise_row_max(sums.states[i], sums.values[i], p_.v_dim, hn::ReduceMax(d, row_max));
      if (i + 1 < std::ssize(rows)) row_max = logits.compute(rows[i + 1], scores[i + 1], nullptr);
      Real* x = scores[i];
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
void run_task(const PreparedProblem& p, const Outputs& outputs, const ForwardPlan<Real>& plan,
              const ForwardTask& task, const ForwardBuffers<Real>& buffers) {
  const std::span<const Row> rows =
      Unit(p, task.unit).rows(task.first_row, task.rows, buffers.rows);
  const i64 count = std::ssize(rows);
  const auto sums_of = [&](i64 i) {
    return task.chunks > 1 ? plan.parts.from(task.part + i * task.part_step)
                           : buffers.sums.from(i * count);
  };
  std::array<std::optional<RowBlock<Format>>, kMaxBundle> blocks;
  for (int i = 0; i < task.bundle; ++i) {
    const i64 first_row = i == 0 ? 0 : i64{i} * blocks[0]->real_rows();
    blocks[i].emplace(Unit(p, task.unit + i), buffers, rows, buffers.q.from(first_row), sums_of(i));
  }
  const bool in_place = blocks[0]->real_rows() <= kFewRows && can_read_in_place(p, kLanes<Real>);
  const KeyRange visible = blocks[0]->visible_keys();
  const int tile_keys = most_tile_keys(p);
  const auto fold = [&](int chunk) {
    for (int i = 0; i < task.bundle; ++i) {
      clear_states(sums_of(i), count);
      sums_of(i).values.clear(count);
    }
    const KeyRange keys = visible.within({chunk * kChunkKeys, (chunk + 1) * kChunkKeys});
    for (int first = keys.begin / tile_keys * tile_keys; first < keys.end; first += tile_keys) {
      if (in_place) {
        RowBlock<Format>::attend_together({blocks.data(), static_cast<size_t>(task.bundle)}, first,
                                          tile_keys, task.chunks > 1 ? keys.end : visible.end);
      } else {
        for (int i = 0; i < task.bundle; ++i) blocks[i]->attend(first, tile_keys);
      }
    }
  };
  if (task.chunks > 1) return fold(task.chunk);

  const int first_chunk = visible.empty() ? 0 : visible.begin / kChunkKeys;
  if (visible.end <= (first_chunk + 1) * kChunkKeys) {
    fold(first_chunk);
  } else {
    clear_states(buffers.totals, task.bundle * count);
    for (int chunk = first_chunk; chunk * kChunkKeys < visible.end; ++chunk) {
      fold(chunk);
      add_chunk(buffers.sums, task.bundle * count, p.v_dim, buffers.totals);
    }
    round_totals(buffers.totals, task.bundle * count, p.v_dim, buffers.sums);
  }
  for (int i = 0; i < task.bundle; ++i) write_rows(blocks[i]->unit(), outputs, rows, sums_of(i));
}

template <class Real>
void add_up_parts(const PreparedProblem& p, const Outputs& outputs, const ForwardPlan<Real>& plan,
                  const ForwardTask& first, const ForwardBuffers<Real>& buffers) {
  if (first.chunks == 1) return;
  clear_states(buffers.totals, first.rows);
  for (i64 chunk = 0; chunk < first.chunks; ++chunk)
    add_chunk(plan.parts.from(first.part + chunk * first.rows), first.rows, p.v_dim,
              buffers.totals);
  round_totals(buffers.totals, first.rows, p.v_dim, buffers.sums);
  const Unit unit(p, first.unit);
  write_rows(unit, outputs, unit.rows(0, first.rows, buffers.rows), buffers.sums);
}

template <class Format>
void forward_in(const Problem& given, const Outputs& outputs, const Context& context) {
  using Real = typename Format::Real;
  Workspace workspace(context);
  ForwardPlan<Real> plan(given, context, workspace);
  workspace.check_fits();
  if (total_rows(given) == 0) return;
  const PreparedProblem p = plan.preparation.run(given, context);
  ForwardSchedule& schedule = plan.schedule;
  schedule.make(p, context);
  for (const Operand& x : {outputs.out, outputs.out_residue})
    prepare_to_fill(x, extents_of(p, "THE"));
  parallel_for(schedule.threads(), Subnormals::kFlush, schedule.tasks(), [&](i64 task, int worker) {
    run_task<Format>(p, outputs, plan, schedule.task(task), plan.buffers[worker]);
  });
  if (schedule.has_parts()) {
    parallel_for(schedule.threads(), Subnormals::kFlush, unit_count(p), [&](i64 unit, int worker) {
      add_up_parts(p, outputs, plan, schedule.first_task_of(unit), plan.buffers[worker]);
    });
  }
  plan.preparation.entries.finish(p, outputs);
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
