// The forward pass: a task walks the key tiles for a block of rows, with a running softmax.
#include <cmath>

#include "cpu/attention/attention.h"
#include "cpu/attention/forward_plan.h"
#include "cpu/dispatch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/forward.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/logits-inl.h"
#include "cpu/attention/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

// exp(logit - highest). A row that has seen nothing has highest = -inf, and -inf less -inf is NaN.
template <class Real>
HWY_INLINE Real decay(Real logit, Real highest) {
  return logit == -kInfinity<Real> ? 0 : hn::GetLane(bounded_exp(splat(logit - highest)));
}

template <class Real>
HWY_INLINE void raise_highest(RowState<Real>& state, Real* values, int v_dim, Real highest) {
  if (!(highest > state.highest)) return;
  const Real before = std::exchange(state.highest, highest);
  if (before == -kInfinity<Real>) return;
  const Real factor = decay(before, highest);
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
    raise_highest(state, into.values[row], v_dim, added.highest);
    const Real factor = decay(added.highest, state.highest);
    state.sum += factor * added.sum;
    state.weight += factor * added.weight;
    for (int e = 0; e < v_dim; ++e) into.values[row][e] += factor * other.values[row][e];
  }
}

template <class Real>
void write_residue(Real* exact, int v_dim, const Line& out, const Line& residue) {
  std::array<Real, kMaxHeadSize> rounded;
  load_row(out.data, out.type, out.stride, v_dim, rounded.data());
  for (int e = 0; e < v_dim; ++e) exact[e] -= rounded[e];
  store_row<Real>(exact, 1, v_dim, residue.data, residue.type, residue.stride);
}

// Brings in the sink, normalises and stores.
template <class Real>
void write_rows(const Unit& unit, const Outputs& outputs, std::span<const Row> rows,
                const RowSums<Real>& sums) {
  const Problem& p = unit.problem;
  const Lines sinks = unit.by_head(p.sinks);
  const Lines out = unit.by_query(outputs.out);
  const Lines residue = unit.by_query(outputs.out_residue);
  const Lines lse = unit.by_head(outputs.lse);
  const Lines stats = unit.by_head(outputs.row_stats);
  for (int i = 0; i < std::ssize(rows); ++i) {
    const Row& row = rows[i];
    RowState<Real>& state = sums.states[i];
    Real* values = sums.values[i];
    if (p.sinks.present) {
      const Real sink = sinks[row].get<Real>();
      raise_highest(state, values, p.v_dim, sink);
      state.sum += decay(sink, state.highest);
      state.weight += decay(sink, state.highest);
    }
    const Real factor = state.sum == 0 ? 0 : static_cast<Real>(p.keep_scale) / state.weight;
    for (int e = 0; e < p.v_dim; e += kLanes<Real>) {
      store_as<Real>(factor == 0 ? splat<Real>(0) : load_as<Real>(values + e) * splat(factor),
                     values + e);
    }
    store_row<Real>(values, 1, p.v_dim, out[row].data, out.first.type, out.first.stride);
    if (outputs.out_residue.present) write_residue(values, p.v_dim, out[row], residue[row]);
    const Real log_sum = state.sum == 0 ? 0 : std::log(state.sum);
    if (outputs.lse.present) lse[row].set(0, state.highest + log_sum);
    if (outputs.row_stats.present) {
      stats[row].set(0, state.highest);
      stats[row].set(1, log_sum);
    }
  }
}

template <class Format>
class ForwardTask {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  ForwardTask(const Unit& unit, const ForwardBuffers<Real>& buffers, std::span<const Row> rows,
              const RowSums<Real>& sums)
      : p_(unit.problem),
        unit_(unit),
        buffers_(buffers),
        rows_(unit.without_padding(rows)),
        sums_(sums) {
    std::fill_n(sums.states, rows.size(), RowState<Real>{-kInfinity<Real>, 0, 0});
    sums.values.clear(std::ssize(rows));
  }

  void attend(KeyRange keys, int tile_keys) {
    RangeSummary block;
    for (int strip = 0; strip < strips(); ++strip) {
      summaries_[strip] = summarize(unit_, rows_of(strip));
      block.add(summaries_[strip].ranges.any);
    }
    if (block.kind(keys) == TileKind::kHidden) return;
    pack_rows<Format>(unit_.by_query(p_.q), rows_, p_.dim, buffers_.q);
    const int begin = greater(keys.begin, block.any.begin / tile_keys * tile_keys);
    for (int first = begin; first < lesser(keys.end, block.any.end); first += tile_keys) {
      attend_tile(KeyTile(unit_, first, tile_keys, kGrain));
    }
  }

 private:
  int strips() const { return static_cast<int>(ceil_div(std::ssize(rows_), kStripRows)); }

  std::span<const Row> rows_of(int strip) const {
    const std::span<const Row> rest = rows_.subspan(size_t{kStripRows} * strip);
    return rest.first(lesser<size_t>(rest.size(), kStripRows));
  }

  void attend_tile(const KeyTile& tile) {
    TileDropout dropout(unit_, tile);
    Matrix<Real> v;
    for (int strip = 0; strip < strips(); ++strip) {
      const std::span<const Row> rows = rows_of(strip);
      const Columns columns = tile.visible_columns(summaries_[strip], rows);
      if (columns.empty()) continue;
      if (v.data == nullptr) v = pack(tile);
      const int count = static_cast<int>(rows.size());
      const RowSums<Real> sums = sums_.from(i64{strip} * kStripRows);
      matmul<Format>(buffers_.q.from(i64{strip} * kStripRows), buffers_.k.from(0, columns.begin),
                     buffers_.scores, {count, columns.width(), p_.dim}, Result::kOverwrite);
      TileLogits<Real> logits(unit_, tile, columns);
      p_.q_words.present ? weigh<true>(rows, columns, logits, dropout, sums)
                         : weigh<false>(rows, columns, logits, dropout, sums);
      matmul<Format>(buffers_.scores, v.from(columns.begin / Format::kDepth), sums.values,
                     {count, p_.v_dim, columns.keys}, Result::kAdd);
    }
  }

  // Returns the values.
  Matrix<Real> pack(const KeyTile& tile) const {
    const int length = unit_.ranges.kv_len;
    pack_keys_transposed<Format>({unit_.by_key(p_.k), length, p_.dim}, tile.first(), tile.count(),
                                 buffers_.staging, buffers_.k);
    pack_keys<Format>({unit_.by_key(p_.v), length, p_.v_dim}, tile.first(), tile.count(),
                      buffers_.v);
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
    for (int i = 0; i < std::ssize(rows); ++i) {
      const V highest = logits.compute(rows, i, buffers_.scores[i], nullptr);
      raise_highest(sums.states[i], sums.values[i], p_.v_dim, hn::ReduceMax(d, highest));
    }
    for (int i = 0; i < std::ssize(rows); ++i) {
      Real* x = buffers_.scores[i];
      RowState<Real>& state = sums.states[i];
      const V shift = splat(state.highest == -kInfinity<Real> ? 0 : state.highest);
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
  const Unit& unit_;
  const ForwardBuffers<Real>& buffers_;
  std::span<const Row> rows_;
  RowSums<Real> sums_;
  std::array<RowsSummary, kMaxStrips> summaries_;
};

template <class Format, class Real>
void run_tasks(const Problem& p, const Outputs& outputs, const ForwardPlan<Real>& plan) {
  const ForwardTiles& tiles = plan.tiles;
  const i64 units = plan.blocks == 0 ? 0 : unit_count(p);
  const auto partial_sums = [&](i64 unit, int split) {
    return plan.partial_sums.from((unit * tiles.splits + split) * plan.block_rows);
  };
  parallel_for(plan.threads, Subnormals::kFlush, units * plan.blocks * tiles.splits,
               [&](i64 task, int worker) HWY_ATTR {
                 const ForwardBuffers<Real>& buffers = plan.buffers[worker];
                 const int split = static_cast<int>(task % tiles.splits);
                 const Unit unit(p, task / tiles.splits / plan.blocks);
                 // Last rows first: under a causal mask they take longest.
                 const i64 block = plan.blocks - 1 - task / tiles.splits % plan.blocks;
                 const std::span<const Row> rows =
                     unit.rows(block * plan.block_rows, plan.block_rows, buffers.rows);
                 const RowSums<Real> sums =
                     tiles.splits > 1 ? partial_sums(unit.index, split) : buffers.sums;
                 const int first_key = split * tiles.split_keys;
                 ForwardTask<Format>(unit, buffers, rows, sums)
                     .attend({first_key, first_key + tiles.split_keys}, tiles.keys);
                 if (tiles.splits == 1) write_rows(unit, outputs, rows, sums);
               });
  if (tiles.splits == 1) return;
  parallel_for(plan.threads, Subnormals::kFlush, units, [&](i64 index, int worker) HWY_ATTR {
    const Unit unit(p, index);
    for (int split = 1; split < tiles.splits; ++split) {
      merge(partial_sums(index, split), plan.block_rows, p.v_dim, partial_sums(index, 0));
    }
    write_rows(unit, outputs, unit.rows(0, plan.block_rows, plan.buffers[worker].rows),
               partial_sums(index, 0));
  });
}

template <class Real>
void forward_in(const Problem& p, const Outputs& outputs, const Context& context) {
  Workspace workspace(context);
  const ForwardPlan<Real> plan(p, context, workspace);
  workspace.check_fits();
  const Problem prepared = plan.bias.prepare(p, context);
  with_format<Real>(p.q.type,
                    [&]<class Format>(Format) { run_tasks<Format>(prepared, outputs, plan); });
}

}  // namespace

void run_forward(const Problem& p, const Outputs& outputs, const Context& context) {
  p.q.type == DType::kFloat64 ? forward_in<double>(p, outputs, context)
                              : forward_in<float>(p, outputs, context);
}

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

int tune(const char* name, int fallback) {
  const char* x = getenv(name);
  return x ? atoi(x) : fallback;
}

size_t forward_workspace(const Problem& p, const Outputs& /*outputs*/, const Context& context) {
  return planned_bytes<ForwardPlan>(p, context);
}

void forward(const Problem& p, const Outputs& outputs, const Context& context) {
  TRUEATTN_DISPATCH(run_forward)(p, outputs, context);
}

}  // namespace trueattn::cpu
#endif
