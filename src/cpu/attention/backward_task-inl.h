// The backward pass of one tile of keys: it walks the row tiles with five products each, keeps d_k
// and d_v, and adds to d_q and d_bias when its turn comes. Its tangent takes up to twelve.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#undef TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_BACKWARD_TASK_INL_H_
#endif

#include "cpu/attention/backward_plan.h"
#include "cpu/attention/backward_tangent-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Stores factor * from, or adds it if `to` holds sums.
template <class Real>
HWY_INLINE void deliver(const Real* from, Real factor, int count, const Line& to, bool summed) {
  if (!summed) return store_row(from, factor, count, to.data, to.type, to.stride);
  add_scaled(from, factor, count, reinterpret_cast<Real*>(to.data));
}

// Of the five products on some pairs of a row and a key.
inline double multiply_adds(const Problem& p, double pairs) {
  return pairs * (3 * p.dim + 2 * p.v_dim);
}

// Clears the rows of some sums that their first product does not overwrite.
template <class Real>
void clear_around(Matrix<Real> sums, i64 rows, int first, int count) {
  sums.clear(first);
  sums.from(first + count).clear(rows - first - count);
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
    i64 first_row;             // Of the tile, in the unit.
    std::span<const Row> all;  // Of the tile, once they are described.
    std::span<const Row> rows;
    int skipped = 0;  // Rows of the tile before those.
    Columns columns;  // The scores' buffers begin with these.
    Bands bands;

    int count() const { return static_cast<int>(rows.size()); }
    M part(M scores, const Band& band) const {
      return scores.from(band.first, band.columns.begin - columns.begin);
    }
  };

  // The inputs with a set of buffers, or their tangents with the other set.
  struct Side {
    const BackwardBuffers<Real>& buffers;
    const Operand &q, &k, &v, &d_out;
    M k_across{};  // Null until the keys are packed.
    M d_logits{};  // Of the step, as the product for d_q takes them.
  };

 public:
  BackwardTask(const Unit& unit, const Gradients& gradients, const BackwardPlan<Real>& plan,
               int key_tile, int worker, PrefetchQueue* later)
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
        d_q_(gradients.d_q.present ? plan.d_q_of(at_, worker) : M{}),
        for_task_(later),
        for_next_step_(&for_task_),
        queue_(&for_next_step_) {
    sides_.emplace_back(Side{buffers_, p_.q, p_.k, p_.v, gradients.d_out});
    if (const Tangents* t = plan.direction)
      sides_.emplace_back(Side{plan.tangent_buffers[worker], t->t_q, t->t_k, t->t_v, t->t_d_out});
    if (plan.bias_sums == BiasSums::kByPair && plan.d_bias.is_summed() && at_.tiles.row_tiles > 0)
      bias_sharer_ = previous_bias_sharer();
    if (p_.has_score_function) function_.emplace(unit, keys_);
    for (const functions::Axes shared : plan.shared_pairs) {
      Operand sums{};
      std::ranges::fill(sums.batch_stride, (shared & functions::kEntry) != 0 ? 0 : 1);
      const i64 sharer = previous_sharer(p_, unit.index, sums, (shared & functions::kHead) != 0);
      if (sharer >= 0) pair_sharers_.emplace_back(sharer);
    }
  }

  void run() {
    // Last rows first: under a causal mask or a window, the task before is then never far behind.
    const TileRange row_tiles = plan_.row_tiles[at_.first_key_tile + key_tile_];
    if (plan_.fetches) {
      enqueue_for_task();
      const double rows = 1.0 * at_.tiles.rows * (row_tiles.end - row_tiles.first);
      for_task_.spread_over(kPrefetchShare * multiply_adds(p_, rows * keys_.count()));
    }
    for (int tile = row_tiles.end - 1; tile >= row_tiles.first; --tile) {
      const Step step = visible_part(tile);
      if (plan_.fetches) enqueue_after(step, row_tiles);
      for (const i64 sharer : pair_sharers_)
        wait_for_rows(progress(sharer, key_tile_).d_pairs, step);
      if (!step.columns.empty()) compute_d_logits(step);
      if (plan_.shared_pairs.size() > 0)
        pass_rows_on(progress(unit_.index, key_tile_).d_pairs, step);
      if (plan_.bias_sums != BiasSums::kNone) add_to_d_bias(step);
      if (plan_.d_slopes.wanted()) sum_by_distance(step);
      if (unit_.terms.have_slope() && plan_.direction == nullptr) apply_slopes(step);
      for (Side& side : sides_) {
        if (!step.columns.empty()) add_to_d_k_and_d_v(step, side);
      }
      add_to_d_q(step);
    }
    if (function_) function_->end_task();
    if (!has_key_sums_) {
      buffers_.d_k.clear(stored_keys_);
      buffers_.d_v.clear(stored_keys_);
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
    return step.all.empty() ? unit_.rows(step.first_row, at_.tiles.rows, buffers_.rows) : step.all;
  }

  // The heads of a tile's first query may begin in the tile before, and share its sums.
  void wait_for_rows(const std::atomic<int>& counter, const Step& step) const {
    wait_until_reaches(counter, Progress::down_to(step.first_row / unit_.group));
  }
  void pass_rows_on(std::atomic<int>& counter, const Step& step) const {
    counter.store(Progress::down_to(ceil_div(step.first_row, unit_.group)),
                  std::memory_order_release);
  }

  void enqueue_for_task() {
    const TokenSpan own{keys_.first(), stored_keys_};
    if (plan_.d_k.wanted()) enqueue(for_task_, unit_.by_key(plan_.d_k.target()), 1, own, p_.dim);
    if (plan_.d_v.wanted()) enqueue(for_task_, unit_.by_key(plan_.d_v.target()), 1, own, p_.v_dim);
    if (key_tile_ + 1 == at_.tiles.key_tiles) return;
    const TokenSpan next{keys_.first() + at_.tiles.keys, at_.tiles.keys};
    enqueue_keys(for_task_, unit_, 1, next);
    if (plan_.direction != nullptr) enqueue_key_tangents(for_task_, unit_, *plan_.direction, next);
    enqueue_rows(for_task_, plan_.row_tiles[at_.first_key_tile + key_tile_ + 1].end - 1);
  }

  void enqueue_after(const Step& step, TileRange row_tiles) {
    const int tile = step.tile;
    for_next_step_.clear();
    if (gradients_.d_q.present && key_tiles_of(summary_of(tile), at_.tiles).end == key_tile_ + 1)
      enqueue(for_next_step_, unit_.by_query(gradients_.d_q), unit_.group, queries_in(tile),
              p_.dim);
    if (tile > row_tiles.first) enqueue_rows(for_next_step_, tile - 1);
    for_next_step_.spread_over(kPrefetchShare *
                               multiply_adds(p_, 1.0 * step.count() * step.columns.keys));
  }

  void enqueue_rows(PrefetchQueue& queue, int tile) const {
    if (tile < 0 || !(summary_of(tile).ranges.any.end > keys_.first())) return;
    for (const Side& side : sides_) {
      if (side.q.present)
        enqueue(queue, unit_.by_query(side.q), unit_.group, queries_in(tile), p_.dim);
      if (side.d_out.present)
        enqueue(queue, unit_.by_query(side.d_out), unit_.group, queries_in(tile), p_.v_dim);
    }
  }

  TokenSpan queries_in(int tile) const {
    return unit_.queries_of(i64{tile} * at_.tiles.rows, at_.tiles.rows);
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
    Step step{tile, i64{tile} * at_.tiles.rows, {}, {}, 0, {}, {}};
    RowsSummary summary = summary_of(tile);
    if (!keys_.may_be_seen(summary)) return step;
    std::span<const Row> rows = step.all = all_rows(step);
    if (p_.masked_rows != nullptr) {
      apply_mask_function(unit_, keys_, rows, summary);
      if (!keys_.may_be_seen(summary)) return step;
    }
    const auto misses = [&](const Row& row) {
      return row.keys.end <= keys_.first() || row.keys.begin >= keys_.first() + keys_.count();
    };
    while (!rows.empty() && misses(rows.back())) rows = rows.first(rows.size() - 1);
    for (; !rows.empty() && misses(rows.front()); ++step.skipped) rows = rows.subspan(1);
    if (!rows.empty()) step.columns = keys_.visible_columns(summary, rows);
    if (step.columns.empty()) return step;
    step.rows = rows;
    step.bands = keys_.bands(summary, rows, step.columns);
    return step;
  }

  void pack_keys_of(Side& side) const {
    const int count = keys_.count();
    const BackwardBuffers<Real>& to = side.buffers;
    if (side.k.present) {
      pack_keys<Format>(KeyLines::of_keys(unit_, keys_, side.k).list(p_.dim), 0, count, to.k);
      side.k_across = Format::across(to.k, count, p_.dim, to.k_across);
      to.k.from(count).clear(round_up(count, kGrain) - count);
      for (int j = 0; j < round_up(count, kGrain); j += kWidth)
        transpose(to.k.from(j), cells<Format>(p_.dim), to.k_transposed.from(0, j));
    }
    if (side.v.present) {
      pack_keys_transposed<Format>(KeyLines::of_values(unit_, keys_, side.v).list(p_.v_dim), count,
                                   to.staging, to.v_transposed);
    }
  }

  void compute_d_logits(const Step& step) {
    const bool is_first = sides_[0].k_across.data == nullptr;
    for (Side& side : sides_) {
      if (is_first) pack_keys_of(side);
      if (side.q.present)
        pack_rows<Format>(unit_.by_query(side.q), step.rows, p_.dim, side.buffers.q);
      if (side.d_out.present)
        pack_rows<Format>(unit_.by_query(side.d_out), step.rows, p_.v_dim, side.buffers.d_out);
    }
    if (function_) function_->begin_step(step.rows);
    for (const Band& band : step.bands) {
      const Columns& columns = band.columns;
      queue_.clear();
      enqueue_terms(queue_, unit_, band.rows, keys_, columns);
      if (plan_.bias_sums == BiasSums::kByPair)
        enqueue_scores(queue_, unit_, plan_.d_bias.target(), band.rows, keys_, columns);
      queue_.spread_over(1.0 * band.count() * columns.keys * (p_.dim + p_.v_dim));
      const auto multiply = [&](M left, M right, int dim, M to) HWY_ATTR {
        matmul<Format>(left.from(band.first), right.from(0, columns.begin), step.part(to, band),
                       {band.count(), columns.keys, dim}, Result::kOverwrite, &queue_);
      };
      multiply(buffers_.q, buffers_.k_transposed, p_.dim, buffers_.weights);
      multiply(buffers_.d_out, buffers_.v_transposed, p_.v_dim, buffers_.d_logits);
      if (plan_.direction != nullptr) {
        differentiate_along(step, band);
      } else {
        p_.has_dropout() ? differentiate_softmax<true>(step, band)
                         : differentiate_softmax<false>(step, band);
      }
    }
    if (function_) function_->end_step();
  }

  i64 first_row_of(const Step& step, const Band& band) const {
    return at_.first_row + step.first_row + step.skipped + band.first;
  }

  // What the bias and ALiBi's slopes take their gradients from.
  M d_scores() const { return plan_.direction != nullptr ? buffers_.slopes : buffers_.d_logits; }

  HWY_NOINLINE void differentiate_along(const Step& step, const Band& band) {
    const Side& side = sides_[1];
    const BackwardBuffers<Real>& x = buffers_;
    const BackwardBuffers<Real>& t = side.buffers;
    const auto if_moved = [](const Operand& tangent, M packed) {
      return tangent.present ? packed : M{};
    };
    const bool sums_scores = plan_.bias_sums != BiasSums::kNone || plan_.d_slopes.wanted();
    const TangentScores<Real> scores{step.part(x.weights, band), step.part(t.weights, band),
                                     step.part(x.d_logits, band), step.part(t.d_logits, band),
                                     sums_scores ? step.part(d_scores(), band) : M{}};
    enqueue_scores(queue_, unit_, plan_.direction->t_bias, band.rows, keys_, band.columns);
    queue_.spread_over(1.0 * band.count() * band.columns.keys * p_.dim);
    sum_products<Format>(
        {{if_moved(side.q, t.q), x.k_transposed}, {x.q, if_moved(side.k, t.k_transposed)}},
        band.first, band, p_.dim, scores.t_dots, &queue_);
    sum_products<Format>({{if_moved(side.d_out, t.d_out), x.v_transposed},
                          {x.d_out, if_moved(side.v, t.v_transposed)}},
                         band.first, band, p_.v_dim, scores.t_d_weights, &queue_);
    const i64 first = first_row_of(step, band);
    differentiate_twice(unit_, keys_, band, *plan_.direction, plan_.row_terms + first,
                        plan_.row_tangents + first, scores, dropout_,
                        function_ ? &*function_ : nullptr);
  }

  // In place: dot products become the kept weights, and the weights' gradients those of the logits.
  template <bool kDropout>
  HWY_NOINLINE void differentiate_softmax(const Step& step, const Band& band) {
    constexpr int kGroup = 8;  // Rows whose logits stay in the first-level cache.
    const RowTerms<Real>* terms = plan_.row_terms + first_row_of(step, band);
    const V keep_scale = splat(static_cast<Real>(p_.keep_scale));
    const int keys = band.columns.keys;
    const M all_weights = step.part(buffers_.weights, band);
    const M all_d_logits = step.part(buffers_.d_logits, band);
    TileLogits<Real> logits(unit_, keys_, band.columns);
    const int group = function_ && function_->reads_derivatives() ? 1 : kGroup;
    for (int i = 0; i < band.count(); ++i) {
      Real* weights = all_weights[i];
      Real* d_logits = all_d_logits[i];
      if ((i & (group - 1)) == 0) {
        V maxima[kGroup];
        logits.compute(band.rows.subspan(i, lesser(group, band.count() - i)), all_weights.from(i),
                       unit_.terms.have_slope() ? step.part(buffers_.slopes, band).from(i) : M{},
                       maxima);
      }
      TileDropout::RowMask<Real> mask{};
      if constexpr (kDropout) mask = dropout_.row_mask<Real>(band.rows[i], band.columns);
      const V shift = splat(terms[i].shift);
      const V log_sum = splat(terms[i].log_sum);
      const V mean = splat(terms[i].mean);
#pragma GCC unroll 2
      for (int j = 0; j < keys; j += kWidth) {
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
      if (function_) function_->add_row(logits.function(), band.rows[i], band.columns, d_logits);
    }
  }

  void add_to_d_bias(const Step& step) {
    if (plan_.bias_sums == BiasSums::kByQuery) return sum_rows(step);
    const Lines to = unit_.by_head(plan_.d_bias.target());
    const bool summed = plan_.d_bias.is_summed();
    if (!summed) clear_hidden_d_bias(step, to);
    if (bias_sharer_ >= 0) wait_for_rows(progress(bias_sharer_, key_tile_).d_bias, step);
    for (const Band& band : step.bands) {
      const M d_logits = step.part(d_scores(), band);
      const Lines columns = to.from(keys_.first() + band.columns.begin);
      for (int i = 0; i < band.count(); ++i)
        deliver<Real>(d_logits[i], 1, band.columns.keys, columns[band.rows[i]], summed);
    }
    pass_rows_on(progress(unit_.index, key_tile_).d_bias, step);
  }

  void clear_hidden_d_bias(const Step& step, const Lines& to) const {
    const std::span<const Row> rows = all_rows(step);
    const auto clear = [&](const Row& row, int begin, int end) {
      if (begin < end)
        std::memset(to[row].at(keys_.first() + begin), 0,
                    size_t{1} * (end - begin) * size_of(to.first.type));
    };
    for (int i = 0; i < std::ssize(rows); ++i) {
      if (i < step.skipped || i >= step.skipped + step.count()) clear(rows[i], 0, stored_keys_);
    }
    for (const Band& band : step.bands) {
      for (const Row& row : band.rows) {
        clear(row, 0, band.columns.begin);
        clear(row, band.columns.begin + band.columns.keys, stored_keys_);
      }
    }
  }

  void sum_rows(const Step& step) const {
    for (const Band& band : step.bands) {
      const M d_logits = step.part(d_scores(), band);
      for (int i = 0; i < band.count(); ++i) {
        V sum = splat<Real>(0);
        for (int j = 0; j < band.columns.keys; j += kWidth)
          sum = sum + load_as<Real>(d_logits[i] + j);
        buffers_.row_sums[band.first + i] = hn::ReduceSum(Tag<Real>(), sum);
      }
    }
  }

  HWY_NOINLINE void sum_by_distance(const Step& step) const {
    const auto policy = policy_of<Real>(unit_, unit_.terms);
    for (const Band& band : step.bands) {
      const M d_logits = step.part(d_scores(), band);
      const int first_key = keys_.first() + band.columns.begin;
      for (int i = 0; i < band.count(); ++i) {
        const auto query = query_of(policy, unit_, band.rows[i]);
        V sum = splat<Real>(0);
        for (int j = 0; j < band.columns.keys; j += kWidth)
          sum = hn::NegMulAdd(load_as<Real>(d_logits[i] + j),
                              VectorPolicy<Real>::distance(query, first_key + j), sum);
        buffers_.distance_sums[band.first + i] = hn::ReduceSum(Tag<Real>(), sum);
      }
    }
  }

  void apply_slopes(const Step& step) const {
    for (const Band& band : step.bands) {
      const M d_logits = step.part(buffers_.d_logits, band);
      const M slopes = step.part(buffers_.slopes, band);
      for (int i = 0; i < band.count(); ++i) {
        for (int j = 0; j < band.columns.keys; j += kWidth) {
          store_as<Real>(load_as<Real>(d_logits[i] + j) * load_as<Real>(slopes[i] + j),
                         d_logits[i] + j);
        }
      }
    }
  }

  void add_to_d_k_and_d_v(const Step& step, Side& side) {
    // The columns that all bands have take one product, and the others one for each band.
    RangeSummary seen;
    for (const Band& band : step.bands) seen.add(band.columns.seen_range());
    const KeyRange common = seen.all.empty() ? KeyRange{0, 0} : seen.all;
    const bool is_first = !std::exchange(has_key_sums_, true);
    const auto add_product = [&](M left, M along, M spare, int dim, M sums) HWY_ATTR {
      if (is_first) clear_around(sums, stored_keys_, common.begin, common.size());
      Format::round_across_in_place(left, step.count(), step.columns.width());
      const M right = Format::across(along, step.count(), dim, spare);
      const auto multiply = [&](int first_row, int rows, KeyRange keys, Result result) HWY_ATTR {
        if (keys.empty()) return;
        const int cell = first_row / Format::kDepth;
        matmul<Format, Left::kTransposed>(left.from(cell, keys.begin - step.columns.begin),
                                          right.from(cell), sums.from(keys.begin),
                                          {keys.size(), dim, rows}, result, &for_next_step_);
      };
      multiply(0, step.count(), common, is_first ? Result::kOverwrite : Result::kAdd);
      for (const Band& band : step.bands) {
        const KeyRange keys = band.columns.seen_range();
        multiply(band.first, band.count(), keys.within({0, common.begin}), Result::kAdd);
        multiply(band.first, band.count(), keys.within({common.end, keys.end}), Result::kAdd);
      }
    };
    const BackwardBuffers<Real>& own = side.buffers;
    side.d_logits =
        Format::round_along(own.d_logits, step.count(), step.columns.width(), own.d_logits_along);
    if (plan_.d_v.wanted() && side.d_out.present)
      add_product(own.weights, own.d_out, own.d_out_across, p_.v_dim, buffers_.d_v);
    if (plan_.d_k.wanted() && side.q.present)
      add_product(own.d_logits, own.q, own.q_across, p_.dim, buffers_.d_k);
  }

  void add_to_rows(const Step& step, const Real* terms, const GradientSums& sums) const {
    const Lines to = unit_.by_head(sums.target());
    for (int i = 0; i < step.count(); ++i) deliver<Real>(terms + i, 1, 1, to[step.rows[i]], true);
  }

  void add_to_d_q(const Step& step) {
    const TileRange turns = key_tiles_of(summary_of(step.tile), at_.tiles);
    if (!turns.contains(key_tile_)) return;
    if (key_tile_ > turns.first)
      wait_until_reaches(progress(unit_.index, key_tile_ - 1).d_q, Progress::down_to(step.tile));
    if (plan_.bias_sums == BiasSums::kByQuery) add_to_rows(step, buffers_.row_sums, plan_.d_bias);
    if (plan_.d_slopes.wanted()) add_to_rows(step, buffers_.distance_sums, plan_.d_slopes);
    if (gradients_.d_q.present) {
      const M sums = d_q_.from(step.first_row);
      const bool is_first = key_tile_ == turns.first;
      if (is_first) {
        clear_around(sums, lesser<i64>(at_.tiles.rows, unit_.row_count() - step.first_row),
                     step.skipped, step.count());
      }
      for (const Band& band : step.bands) {
        const KeyRange keys = band.columns.seen_range();
        Result result = is_first ? Result::kOverwrite : Result::kAdd;
        for (const Side& side : sides_) {
          if (!side.k.present) continue;
          matmul<Format>(
              side.d_logits.from(band.first, (keys.begin - step.columns.begin) / Format::kDepth),
              side.k_across.from(keys.begin / Format::kDepth), sums.from(step.skipped + band.first),
              {band.count(), p_.dim, keys.size()}, std::exchange(result, Result::kAdd),
              &for_next_step_);
        }
      }
      if (key_tile_ == turns.end - 1) store_d_q(all_rows(step), sums);
    }
    progress(unit_.index, key_tile_)
        .d_q.store(Progress::down_to(step.tile), std::memory_order_release);
  }

  template <class List>
  static void store_scaled(M sums, double factor, const List& to) {
    store_lines(
        sums, [factor = static_cast<Real>(factor)](int /*row*/) { return factor; }, to);
  }

  void store_d_q(std::span<const Row> rows, M sums) const {
    store_scaled(sums, p_.scale, LineList(unit_.by_query(gradients_.d_q), rows, p_.dim));
  }

  void deliver_keys(const GradientSums& gradient, M sums, int dim, double factor) const {
    if (!gradient.wanted()) return;
    const i64 sharer =
        gradient.is_summed() ? previous_sharer(p_, unit_.index, gradient.target(), false) : -1;
    if (sharer >= 0) wait_until_reaches(progress(sharer, key_tile_).d_kv, 1);
    const KeyLines lines(unit_, gradient.target(), 0, keys_.first(), stored_keys_);
    const LineList to = lines.list(dim);
    if (!gradient.is_summed()) return store_scaled(sums, factor, to);
    for (int j = 0; j < stored_keys_; ++j)
      deliver(sums[j], static_cast<Real>(factor), dim, to[j], true);
  }

  const PreparedProblem& p_;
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
  InlineVector<Side, 2> sides_;
  bool has_key_sums_ = false;
  i64 bias_sharer_ = -1;
  InlineVector<i64, 3> pair_sharers_;
  std::optional<FunctionGradients<Real>> function_;
  PrefetchQueue for_task_, for_next_step_, queue_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
