// The backward pass of one tile of keys: it walks the row tiles with five products each, keeps d_k
// and d_v, and adds to d_q and d_bias when its turn comes.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#undef TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#endif

#include "cpu/attention/backward_plan.h"
#include "cpu/attention/logits-inl.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Stores factor * from, or adds it if `to` holds sums.
template <class Real>
HWY_INLINE void deliver(const Real* from, Real factor, int count, const Line& to, bool summed) {
  if (!summed) return store_row(from, factor, count, to.data, to.type, to.stride);
  add_scaled(from, factor, count, reinterpret_cast<Real*>(to.data));
}

template <class Format>
class BackwardTask {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using M = Matrix<Real>;
  static constexpr int kWidth = kLanes<Real>;

  // The part of a row tile that meets this task's keys.
  struct Step {
    int tile;
    i64 first_row;  // Of the tile, in the unit.
    std::span<const Row> rows;
    int skipped = 0;  // Rows of the tile before those.
    Columns columns;

    int count() const { return static_cast<int>(rows.size()); }
  };

 public:
  BackwardTask(const Unit& unit, const Gradients& gradients, const BackwardPlan<Real>& plan,
               int key_tile, int worker)
      : p_(unit.problem),
        unit_(unit),
        gradients_(gradients),
        plan_(plan),
        buffers_(plan.buffers[worker]),
        at_(plan.schedule.units()[unit.index]),
        key_tile_(key_tile),
        keys_(unit, key_tile * at_.tiles.keys, at_.tiles.keys, kGrain),
        stored_keys_(lesser(at_.tiles.keys, unit.batch.keys.count - keys_.first())),
        dropout_(unit, keys_),
        d_q_(gradients.d_q.present ? plan.d_q_of(at_, worker) : M{}) {
    if (plan.bias_sums == BiasSums::kByPair && plan.d_bias.is_summed() && at_.tiles.row_tiles > 0)
      bias_sharer_ = previous_bias_sharer();
  }

  void run() {
    buffers_.d_k.clear(stored_keys_);
    buffers_.d_v.clear(stored_keys_);
    // Last rows first: under a causal mask or a window, the task before is then never far behind.
    const TileRange row_tiles = plan_.row_tiles[at_.first_key_tile + key_tile_];
    for (int tile = row_tiles.end - 1; tile >= row_tiles.first; --tile) {
      const Step step = visible_part(tile);
      if (!step.columns.empty()) compute_d_logits(step);
      if (plan_.bias_sums != BiasSums::kNone) add_to_d_bias(step);
      if (unit_.terms.have_slope()) apply_slopes(step);
      const M d_logits = step.columns.empty() ? M{} : add_to_d_k_and_d_v(step);
      add_to_d_q(step, d_logits);
    }
    deliver_keys(plan_.d_k, buffers_.d_k, p_.dim, p_.scale);
    deliver_keys(plan_.d_v, buffers_.d_v, p_.v_dim, p_.keep_scale);
    progress(unit_.index, key_tile_).d_kv.store(1, std::memory_order_release);
  }

 private:
  Progress& progress(i64 unit, int key_tile) const {
    return plan_.progress[plan_.schedule.units()[unit].first_key_tile + key_tile];
  }
  const RowsSummary& summary_of(int tile) const {
    return plan_.summaries[at_.first_row_tile + tile];
  }
  std::span<const Row> all_rows(const Step& step) const {
    return unit_.rows(step.first_row, at_.tiles.rows, buffers_.rows);
  }

  // Passes over the sequences that have no part in this key tile.
  i64 previous_bias_sharer() const {
    const Operand& sums = plan_.d_bias.target();
    for (i64 unit = unit_.index;;) {
      unit = previous_sharer(p_, unit, sums, sums.stride[0] == 0);
      if (unit < 0) return unit;
      const BackwardTiles& tiles = plan_.schedule.units()[unit].tiles;
      if (key_tile_ < tiles.key_tiles && tiles.row_tiles > 0) return unit;
    }
  }

  Step visible_part(int tile) const {
    Step step{tile, i64{tile} * at_.tiles.rows, {}, 0, {}};
    const RowsSummary& summary = summary_of(tile);
    if (!keys_.may_be_seen(summary)) return step;
    std::span<const Row> rows = all_rows(step);
    const auto misses = [&](const Row& row) {
      return row.keys.end <= keys_.first() || row.keys.begin >= keys_.first() + keys_.count();
    };
    while (!rows.empty() && misses(rows.back())) rows = rows.first(rows.size() - 1);
    for (; !rows.empty() && misses(rows.front()); ++step.skipped) rows = rows.subspan(1);
    if (!rows.empty()) step.columns = keys_.visible_columns(summary, rows);
    if (!step.columns.empty()) step.rows = rows;
    return step;
  }

  void pack_keys_once() {
    if (k_across_.data != nullptr) return;
    const int count = keys_.count();
    pack_keys<Format>(KeyLines::of_keys(unit_, keys_).walk(p_.dim), 0, count, buffers_.k);
    k_across_ = Format::across(buffers_.k, count, p_.dim, buffers_.k_across);
    buffers_.k.from(count).clear(round_up(count, kGrain) - count);
    for (int j = 0; j < round_up(count, kGrain); j += kWidth) {
      transpose(buffers_.k.from(j), cells<Format>(p_.dim), buffers_.k_transposed.from(0, j));
    }
    pack_keys_transposed<Format>(KeyLines::of_values(unit_, keys_).walk(p_.v_dim), count,
                                 buffers_.staging, buffers_.v_transposed);
  }

  void compute_d_logits(const Step& step) {
    pack_keys_once();
    const Columns& columns = step.columns;
    TileLogits<Real> logits(unit_, keys_, columns);
    queue_.clear();
    logits.queue_reads(step.rows, queue_);
    if (plan_.bias_sums == BiasSums::kByPair && !stays_in_cache(p_, plan_.d_bias.target())) {
      queue_.add(unit_.by_head(plan_.d_bias.target()), step.rows, keys_.first() + columns.begin,
                 columns.keys);
    }
    pack_rows<Format>(unit_.by_query(p_.q), step.rows, p_.dim, buffers_.q);
    matmul<Format>(buffers_.q, buffers_.k_transposed.from(0, columns.begin), buffers_.weights,
                   {step.count(), columns.keys, p_.dim}, Result::kOverwrite, queue_.unless_empty());
    pack_rows<Format>(unit_.by_query(gradients_.d_out), step.rows, p_.v_dim, buffers_.d_out);
    matmul<Format>(buffers_.d_out, buffers_.v_transposed.from(0, columns.begin), buffers_.d_logits,
                   {step.count(), columns.width(), p_.v_dim}, Result::kOverwrite,
                   queue_.unless_empty());
    p_.has_dropout() ? differentiate_softmax<true>(step, logits)
                     : differentiate_softmax<false>(step, logits);
  }

  // In place: dot products become the kept weights, and the weights' gradients those of the logits.
  template <bool kDropout>
  HWY_NOINLINE void differentiate_softmax(const Step& step, TileLogits<Real>& logits) {
    const RowTerms<Real>* terms = plan_.row_terms + at_.first_row + step.first_row + step.skipped;
    const V keep_scale = splat(static_cast<Real>(p_.keep_scale));
    const int width = step.columns.width();
    for (int i = 0; i < step.count(); ++i) {
      Real* weights = buffers_.weights[i];
      Real* d_logits = buffers_.d_logits[i];
      logits.compute(step.rows[i], weights, buffers_.slopes[i]);
      TileDropout::RowMask<Real> mask{};
      if constexpr (kDropout) mask = dropout_.row_mask<Real>(step.rows[i], step.columns);
      const V shift = splat(terms[i].shift);
      const V log_sum = splat(terms[i].log_sum);
      const V mean = splat(terms[i].mean);
#pragma GCC unroll 2
      for (int j = 0; j < width; j += kWidth) {
        const V weight = bounded_exp((load_as<Real>(weights + j) - shift) - log_sum);
        V kept = weight;
        V d_weight = load_as<Real>(d_logits + j);
        if constexpr (kDropout) {
          const auto dropped = mask.dropped(j);
          kept = hn::IfThenZeroElse(dropped, weight);
          d_weight = hn::IfThenZeroElse(dropped, d_weight * keep_scale);
        }
        store_as<Real>(kept, weights + j);
        store_as<Real>(weight * (d_weight - mean), d_logits + j);
      }
    }
  }

  void add_to_d_bias(const Step& step) {
    if (plan_.bias_sums == BiasSums::kByQuery) return sum_rows(step);
    const Lines to = unit_.by_head(plan_.d_bias.target());
    const bool summed = plan_.d_bias.is_summed();
    if (!summed) clear_hidden_d_bias(step, to);
    if (bias_sharer_ >= 0) {
      // The heads of this tile's first query may begin in the tile before, and share its sums.
      wait_until_reaches(progress(bias_sharer_, key_tile_).d_bias,
                         Progress::down_to(step.first_row / unit_.group));
    }
    const int first_key = keys_.first() + step.columns.begin;
    for (int i = 0; i < step.count(); ++i) {
      deliver<Real>(buffers_.d_logits[i], 1, step.columns.keys, to[step.rows[i]].from(first_key),
                    summed);
    }
    progress(unit_.index, key_tile_)
        .d_bias.store(Progress::down_to(ceil_div(step.first_row, unit_.group)),
                      std::memory_order_release);
  }

  void clear_hidden_d_bias(const Step& step, const Lines& to) const {
    const std::span<const Row> rows = all_rows(step);
    const auto clear = [&](const Row& row, int begin, int end) {
      if (begin < end)
        std::memset(to[row].at(keys_.first() + begin), 0,
                    size_t{1} * (end - begin) * size_of(to.first.type));
    };
    for (int i = 0; i < std::ssize(rows); ++i) {
      const bool computed = i >= step.skipped && i < step.skipped + step.count();
      clear(rows[i], 0, computed ? step.columns.begin : stored_keys_);
      if (computed) clear(rows[i], step.columns.begin + step.columns.keys, stored_keys_);
    }
  }

  void sum_rows(const Step& step) const {
    for (int i = 0; i < step.count(); ++i) {
      V sum = splat<Real>(0);
      for (int j = 0; j < step.columns.width(); j += kWidth)
        sum = sum + load_as<Real>(buffers_.d_logits[i] + j);
      buffers_.row_sums[i] = hn::ReduceSum(Tag<Real>(), sum);
    }
  }

  void apply_slopes(const Step& step) const {
    for (int i = 0; i < step.count(); ++i) {
      Real* d_logits = buffers_.d_logits[i];
      for (int j = 0; j < step.columns.width(); j += kWidth) {
        store_as<Real>(load_as<Real>(d_logits + j) * load_as<Real>(buffers_.slopes[i] + j),
                       d_logits + j);
      }
    }
  }

  // Returns the logits' gradients as the product for d_q takes them.
  M add_to_d_k_and_d_v(const Step& step) const {
    const Columns& columns = step.columns;
    const auto add_product = [&](M left, M right, M spare, int dim, M sums) HWY_ATTR {
      Format::round_across_in_place(left, step.count(), columns.width());
      matmul<Format, Left::kTransposed>(left, Format::across(right, step.count(), dim, spare),
                                        sums.from(columns.begin), {columns.keys, dim, step.count()},
                                        Result::kAdd);
    };
    const M d_logits = Format::round_along(buffers_.d_logits, step.count(), columns.width(),
                                           buffers_.d_logits_along);
    if (plan_.d_v.wanted())
      add_product(buffers_.weights, buffers_.d_out, buffers_.d_out_across, p_.v_dim, buffers_.d_v);
    if (plan_.d_k.wanted())
      add_product(buffers_.d_logits, buffers_.q, buffers_.q_across, p_.dim, buffers_.d_k);
    return d_logits;
  }

  void add_to_d_q(const Step& step, M d_logits) const {
    const TileRange turns = key_tiles_of(summary_of(step.tile), at_.tiles);
    if (!turns.contains(key_tile_)) return;
    if (key_tile_ > turns.first)
      wait_until_reaches(progress(unit_.index, key_tile_ - 1).d_q, Progress::down_to(step.tile));
    if (plan_.bias_sums == BiasSums::kByQuery) {
      const Lines to = unit_.by_head(plan_.d_bias.target());
      for (int i = 0; i < step.count(); ++i)
        deliver<Real>(buffers_.row_sums + i, 1, 1, to[step.rows[i]], true);
    }
    if (gradients_.d_q.present) {
      const M sums = d_q_.from(step.first_row);
      if (key_tile_ == turns.first)
        sums.clear(lesser<i64>(at_.tiles.rows, unit_.row_count() - step.first_row));
      if (!step.columns.empty()) {
        matmul<Format>(d_logits, k_across_.from(step.columns.begin / Format::kDepth),
                       sums.from(step.skipped), {step.count(), p_.dim, step.columns.keys},
                       Result::kAdd);
      }
      if (key_tile_ == turns.end - 1) store_d_q(all_rows(step), sums);
    }
    progress(unit_.index, key_tile_)
        .d_q.store(Progress::down_to(step.tile), std::memory_order_release);
  }

  void store_d_q(std::span<const Row> rows, M sums) const {
    const LineWalk to(unit_.by_query(gradients_.d_q), rows, p_.dim);
    for (int i = 0; i < std::ssize(rows); ++i)
      deliver(sums[i], static_cast<Real>(p_.scale), p_.dim, to[i], false);
  }

  void deliver_keys(const GradientSums& gradient, M sums, int dim, double factor) const {
    if (!gradient.wanted()) return;
    const i64 sharer =
        gradient.is_summed() ? previous_sharer(p_, unit_.index, gradient.target(), false) : -1;
    if (sharer >= 0) wait_until_reaches(progress(sharer, key_tile_).d_kv, 1);
    const KeyLines lines(unit_, gradient.target(), 0, keys_.first(), stored_keys_);
    const LineWalk to = lines.walk(dim);
    for (int j = 0; j < stored_keys_; ++j)
      deliver(sums[j], static_cast<Real>(factor), dim, to[j], gradient.is_summed());
  }

  const Problem& p_;
  const Unit& unit_;
  const Gradients& gradients_;
  const BackwardPlan<Real>& plan_;
  const BackwardBuffers<Real>& buffers_;
  const BackwardUnit& at_;
  int key_tile_;
  KeyTile keys_;
  int stored_keys_;  // With padding.
  TileDropout dropout_;
  M d_q_;
  M k_across_;  // Null until the keys are packed.
  i64 bias_sharer_ = -1;
  PrefetchQueue queue_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
