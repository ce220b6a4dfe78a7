// The forward pass: a task walks the key tiles for a block of rows, with a running softmax.
#include <cmath>
#include <utility>

#include "cpu/attention/attention.h"
#include "cpu/attention/forward_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/dropout-inl.h"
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
void add_sinks(const Unit& unit, std::span<const Row> rows, const RowSums<Real>& sums) {
  const Lines sinks = unit.by_head(unit.problem.sinks);
  for (int i = 0; i < std::ssize(rows); ++i) {
    RowState<Real>& state = sums.states[i];
    const Real sink = sinks[rows[i]].get<Real>();
    const Real row_max = sink > state.row_max ? sink : state.row_max;
    const Real of_keys = decay(state.row_max, row_max);
    const Real of_sink = decay(sink, row_max);
    state = {row_max, state.sum * of_keys + of_sink, state.weight * of_keys + of_sink};
    for (int e = 0; e < unit.problem.v_dim; e += kLanes<Real>)
      store_as<Real>(load_as<Real>(sums.values[i] + e) * splat(of_keys), sums.values[i] + e);
  }
}

template <class Real>
void write_statistics(const Unit& unit, const Outputs& outputs, std::span<const Row> rows,
                      const RowState<Real>* states) {
  const Lines lse = unit.by_head(outputs.lse);
  const Lines stats = unit.by_head(outputs.row_stats);
  for (int i = 0; i < std::ssize(rows); ++i) {
    const Real log_sum = states[i].sum == 0 ? 0 : std::log(states[i].sum);
    if (outputs.lse.present) lse[rows[i]].set(0, states[i].row_max + log_sum);
    if (outputs.row_stats.present) {
      stats[rows[i]].set(0, states[i].row_max);
      stats[rows[i]].set(1, log_sum);
    }
  }
}

// Brings in the sink, normalises and stores.
template <class Real>
void write_rows(const Unit& unit, const Outputs& outputs, std::span<const Row> rows,
                const RowSums<Real>& sums) {
  const Problem& p = unit.problem;
  for (int i = 0; i < std::ssize(rows); ++i) {
    if (sums.states[i].sum == 0) std::fill_n(sums.values[i], p.v_dim, 0);
  }
  if (p.sinks.present) add_sinks(unit, rows, sums);
  const auto factor_of = [states = sums.states, scale = static_cast<Real>(p.keep_scale)](int i) {
    return states[i].sum == 0 ? 0 : scale / states[i].weight;
  };
  const Lines out = unit.by_query(outputs.out);
  store_lines(sums.values, factor_of, LineList(out, rows, p.v_dim));
  if (outputs.out_residue.present) {
    const LineList residue(unit.by_query(outputs.out_residue), rows, p.v_dim);
    for (int i = 0; i < std::ssize(rows); ++i)
      write_residue<Real>(sums.values[i], factor_of(i), p.v_dim, out[rows[i]], residue[i]);
  }
  if (outputs.lse.present || outputs.row_stats.present)
    write_statistics(unit, outputs, rows, sums.states);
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

  void begin_chunk(i64 rows) {
    clear_states(sums_, rows);
    has_values_ = {};
  }

  void attend(int first_key, int keys, PrefetchQueue* later) {
    const KeyTile tile(unit_, first_key, keys, kGrain);
    TileDropout dropout(unit_, tile);
    PrefetchQueue queue(later);
    Matrix<Real> v;
    for (int strip = 0; strip < strips(); ++strip) {
      std::span<const Row> rows = rows_of(strip);
      RowsSummary summary = summaries_[strip];
      if (p_.masked_rows != nullptr) apply_mask_function(unit_, tile, rows, summary);
      const Columns columns = tile.visible_columns(summary, rows);
      if (columns.empty()) continue;
      if (v.data == nullptr) v = pack(tile);
      const Result result = result_for(strip);
      for (const Band& band : tile.bands(summary, rows, columns)) {
        const Columns& own = band.columns;
        const i64 first = i64{strip} * kStripRows + band.first;
        queue.clear();
        enqueue_terms(queue, unit_, band.rows, tile, own);
        queue.spread_over(1.0 * band.count() * own.keys * p_.dim);
        matmul<Format>(q_.from(first), buffers_.k.from(0, own.begin), buffers_.scores,
                       {band.count(), own.keys, p_.dim}, Result::kOverwrite, &queue);
        TileLogits<Real> logits(unit_, tile, own);
        std::array<Real, kStripRows> decays;
        weigh(band.rows, own, logits, dropout, buffers_.scores, sums_.states + first,
              decays.data());
        matmul<Format>(buffers_.scores.from(0, own.skipped / Format::kDepth),
                       v.from((own.begin + own.skipped) / Format::kDepth), sums_.values.from(first),
                       {band.count(), p_.v_dim, own.seen_range().size()}, result, later,
                       decays.data());
      }
    }
  }

  // The same for a bundle of blocks with few rows, whose queries lie one block after another.
  static void attend_together(std::span<RowBlock> blocks, int first_key, int keys, int end_key) {
    const RowBlock& leader = blocks[0];
    const PreparedProblem& p = leader.p_;
    const ForwardBuffers<Real>& buffers = leader.buffers_;
    const int count = leader.real_rows();
    std::array<std::span<const Row>, kMaxBundle> rows;
    InlineVector<KeyTile, kMaxBundle> tiles;
    std::array<Columns, kMaxBundle> all_columns;
    const std::span<Columns> columns(all_columns.data(), blocks.size());
    for (int i = 0; i < std::ssize(blocks); ++i) {
      tiles.emplace_back(blocks[i].unit_, first_key, keys, kGrain);
      rows[i] = leader.rows_;
      RowsSummary summary = leader.summaries_[0];
      if (p.masked_rows != nullptr)
        apply_mask_function(blocks[i].unit_, tiles[i], rows[i], summary, i * count);
      columns[i] = tiles[i].visible_columns(summary, rows[i]);
    }
    const KeyStream k{leader.unit_, p.k, p.pages.k_stride, first_key, tiles[0].count()};
    const KeyStream v{leader.unit_, p.v, p.pages.v_stride, first_key, k.count};
    const KeyStream next_k{leader.unit_, p.k, p.pages.k_stride, first_key + keys,
                           clamped(end_key - first_key - keys, 0, keys)};
    multiply_by_keys<Format>(
        {k, v, count, columns, leader.q_, buffers.scores, buffers.staging.data});
    std::array<std::array<Real, kMaxLanes>, kMaxBundle> decays;
    for (int i = 0; i < std::ssize(blocks); ++i) {
      if (columns[i].empty()) continue;
      const RowBlock& block = blocks[i];
      TileDropout dropout(block.unit_, tiles[i]);
      TileLogits<Real> logits(block.unit_, tiles[i], columns[i]);
      block.weigh(rows[i], columns[i], logits, dropout, buffers.scores.from(i * count),
                  block.sums_.states, decays[i].data());
    }
    buffers.tile_values.clear(std::ssize(blocks) * count);
    multiply_by_values<Format>(
        {v, next_k, count, columns, buffers.scores, buffers.tile_values, buffers.staging.data});
    for (int i = 0; i < std::ssize(blocks); ++i) {
      if (!columns[i].empty())
        blocks[i].add_values(buffers.tile_values.from(i * count), decays[i].data());
    }
  }

  int real_rows() const { return static_cast<int>(rows_.size()); }

 private:
  int strips() const { return strips_in(rows_); }
  std::span<const Row> rows_of(int strip) const { return strip_of(rows_, strip); }

  // Returns the values.
  Matrix<Real> pack(const KeyTile& tile) const {
    pack_keys_transposed<Format>(KeyLines::of_keys(unit_, tile, p_.k).list(p_.dim), tile.count(),
                                 buffers_.staging, buffers_.k);
    pack_keys<Format>(KeyLines::of_values(unit_, tile, p_.v).list(p_.v_dim), 0, tile.count(),
                      buffers_.v);
    return Format::across(buffers_.v, tile.count(), p_.v_dim, buffers_.v_across);
  }

  Result result_for(int strip) {
    return std::exchange(has_values_[strip], true) ? Result::kAdd : Result::kOverwrite;
  }

  // As `matmul` ends.
  void add_values(Matrix<Real> of_tile, const Real* decays) {
    const bool adds = result_for(0) == Result::kAdd;
    for (int row = 0; row < real_rows(); ++row) {
      for (int e = 0; e < p_.v_dim; e += kWidth) {
        Real* const to = sums_.values[row] + e;
        const V added = load_as<Real>(of_tile[row] + e);
        store_as<Real>(adds ? hn::MulAdd(load_as<Real>(to), splat(decays[row]), added) : added, to);
      }
    }
  }

  // Turns the dot products into weights, in place and in the product's format. `decays` gets what
  // each row's earlier values shrink by, and has room for whole vectors.
  void weigh(std::span<const Row> rows, const Columns& columns, TileLogits<Real>& logits,
             TileDropout& dropout, Matrix<Real> scores, RowState<Real>* states,
             Real* decays) const {
    for (size_t i = 0; i < rows.size(); i += kWidth) {
      (p_.has_dropout()
           ? weigh_group<true>
           : weigh_group<false>)(rows.subspan(i, lesser<size_t>(kWidth, rows.size() - i)), columns,
                                 logits, dropout, scores.from(i), states + i, decays + i);
    }
  }

  // A group has a row for each lane, so that the rows share their reductions.
  template <bool kDropout>
  static HWY_NOINLINE void weigh_group(std::span<const Row> rows, const Columns& columns,
                                       TileLogits<Real>& logits, TileDropout& dropout,
                                       Matrix<Real> scores, RowState<Real>* states, Real* decays) {
    // Dividing by the sum of the rounded weights keeps the output a true mean of the values, which
    // the backward pass relies on where they are all much alike.
    constexpr bool kSumRounded = Format::kDepth == 2 && !kDropout;
    const int count = static_cast<int>(rows.size());
    const int width = columns.width();
    std::array<Real, kWidth> maxima{}, shifts, totals, weights;
    for (int i = 0; i < count; ++i) maxima[i] = states[i].row_max;
    V sums[kWidth];
    V rounded_sums[kWidth];
    logits.compute(rows, scores, {}, sums);
    const V before = load_as<Real>(maxima.data());
    const V of_tile = max_of_each(sums, count);
    const V row_max = hn::IfThenElse(of_tile > before, of_tile, before);
    // A row that has seen nothing has -inf, and -inf less -inf is NaN.
    const V row_shift = hn::IfThenZeroElse(row_max == splat(-kInfinity<Real>), row_max);
    store_as<Real>(row_max, maxima.data());
    store_as<Real>(row_shift, shifts.data());
    store_as<Real>(bounded_exp(before - row_shift), decays);
    for (int i = 0; i < count; ++i) {
      Real* x = scores[i];
      const V shift = splat(shifts[i]);
      TileDropout::RowMask<Real> mask{};
      if constexpr (kDropout) mask = dropout.row_mask<Real>(rows[i], columns);
      V sum = splat<Real>(0);
      V rounded_sum = splat<Real>(0);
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
      sums[i] = sum;
      if (kSumRounded) rounded_sums[i] = rounded_sum;
    }
    const V total = sum_of_each(sums, count);
    store_as<Real>(total, totals.data());
    store_as<Real>(kSumRounded ? sum_of_each(rounded_sums, count) : total, weights.data());
    for (int i = 0; i < count; ++i) {
      states[i] = {maxima[i], states[i].sum * decays[i] + totals[i],
                   states[i].weight * decays[i] + weights[i]};
    }
  }

  const PreparedProblem& p_;
  Unit unit_;
  const ForwardBuffers<Real>& buffers_;
  std::span<const Row> rows_;
  Matrix<Real> q_;
  RowSums<Real> sums_;
  RangeSummary all_rows_;
  std::array<RowsSummary, kMaxStrips> summaries_;
  std::array<bool, kMaxStrips> has_values_{};  // Of the chunk.
};

// What a task reads first.
void enqueue_start(PrefetchQueue& queue, const PreparedProblem& p, const ForwardTask& task) {
  const Unit unit(p, task.unit);
  const TokenSpan queries = unit.queries_of(task.first_row, task.rows);
  enqueue(queue, unit.by_query(p.q), unit.group * task.bundle, queries, p.dim);
  const int keys = most_tile_keys(p);
  const int first = greater(unit.keys_of(queries.first).begin, task.chunk * kChunkKeys);
  enqueue_keys(queue, unit, task.bundle, {first / keys * keys, keys});
}

template <class Format, class Real>
void run_task(const PreparedProblem& p, const Outputs& outputs, const ForwardPlan<Real>& plan,
              i64 index, int worker) {
  const ForwardBuffers<Real>& buffers = plan.buffers[worker];
  const ForwardTask task = plan.schedule.task(index);
  const std::span<const Row> rows =
      Unit(p, task.unit).rows(task.first_row, task.rows, buffers.rows);
  const i64 count = std::ssize(rows);
  const auto sums_of = [&](i64 i) {
    return task.chunks > 1 ? plan.parts.from(task.part + i * task.part_step)
                           : buffers.sums.from(i * count);
  };
  InlineVector<RowBlock<Format>, kMaxBundle> blocks;
  for (int i = 0; i < task.bundle; ++i) {
    const i64 first_row = i == 0 ? 0 : i64{i} * blocks[0].real_rows();
    blocks.emplace_back(Unit(p, task.unit + i, worker), buffers, rows, buffers.q.from(first_row),
                        sums_of(i));
  }
  const bool in_place = blocks[0].real_rows() <= kFewRows && can_read_in_place(p, kLanes<Real>);
  const KeyRange visible = blocks[0].visible_keys();
  const int tile_keys = most_tile_keys(p);
  const Unit& leader = blocks[0].unit();
  PrefetchQueue for_next_task;
  PrefetchQueue for_next_tile(&for_next_task);
  const bool fetches = !in_place && is_large(p);
  const auto work_per_key = static_cast<double>(task.bundle * count * (p.dim + p.v_dim));
  if (fetches) {
    for (const Operand* x : {&outputs.out, &outputs.out_residue}) {
      if (x->present)
        enqueue(for_next_task, leader.by_query(*x), leader.group * task.bundle, queries_of(rows),
                p.v_dim);
    }
    const Tickets& tickets = plan.schedule.tickets();
    if (const i64 next = tickets.likely_after(index); next < tickets.tasks)
      enqueue_start(for_next_task, p, plan.schedule.task(next));
    for_next_task.spread_over(kPrefetchShare * work_per_key *
                              (task.chunks > 1 ? kChunkKeys : visible.size()));
  }
  const auto fold = [&](int chunk) {
    for (int i = 0; i < task.bundle; ++i) blocks[i].begin_chunk(count);
    const KeyRange keys = visible.within({chunk * kChunkKeys, (chunk + 1) * kChunkKeys});
    for (int first = keys.begin / tile_keys * tile_keys; first < keys.end; first += tile_keys) {
      if (in_place) {
        RowBlock<Format>::attend_together({blocks.begin(), blocks.end()}, first, tile_keys,
                                          task.chunks > 1 ? keys.end : visible.end);
      } else {
        for_next_tile.clear();
        const int next = first + tile_keys;
        if (fetches)
          enqueue_keys(for_next_tile, leader, task.bundle,
                       {next, lesser(tile_keys, visible.end - next)});
        for_next_tile.spread_over(kPrefetchShare * work_per_key * tile_keys);
        for (int i = 0; i < task.bundle; ++i) blocks[i].attend(first, tile_keys, &for_next_tile);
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
  for (int i = 0; i < task.bundle; ++i) write_rows(blocks[i].unit(), outputs, rows, sums_of(i));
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
  parallel_for(schedule.tickets(), Subnormals::kFlush,
               [&](i64 task, int worker) { run_task<Format>(p, outputs, plan, task, worker); });
  if (schedule.has_parts()) {
    parallel_for(
        schedule.tickets().threads, Subnormals::kFlush, unit_count(p), [&](i64 unit, int worker) {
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
