// The forward pass's tangent, of first or second order. A block owns a tile of one head's queries
// and walks the visible key tiles. The rows' statistics are known, so there is no running softmax.
#pragma once

#include "cuda/kernels/attention/portable/tangents.cuh"
#include "cuda/kernels/tiles/fragment_store.cuh"

namespace trueattn::cuda {

template <class Settings>
class PortableTangent {
  using Tiles = PortableTiles<Settings, false>;
  using Real = typename Tiles::Real;
  using Math = DeviceMath<Real>;
  static constexpr DType kType = Settings::kType;
  static constexpr int kKeys = Settings::kKeys, kOrder = Settings::kDirections;
  static constexpr int kWarpRows = Settings::kQueries / (Settings::kThreads / kWarpSize);
  using Stored = StoredOf<kType>;
  using Scores = Fragment<Real, kWarpRows, kKeys>;
  using Output = Fragment<Real, kWarpRows, Settings::kVDim>;

  struct Row {
    RowStatistics<Real> statistics;
    Real t_lse[kMaxDirections];  // Given, in a second derivative.
    Real sum;                    // Of the thread's TangentWeights::of_value.
    // The same as the product takes them, so that their rounding cancels where one key dominates.
    Real rounded_sum;
  };

  // A step's dot products and their derivatives, and then its TangentWeights.
  struct Products {
    Scores dots, moved[kOrder], second;
  };

 public:
  TRUEATTN_DEVICE explicit PortableTangent(const PortableTangentParameters& parameters)
      : parameters_(parameters),
        a_(parameters.arguments),
        p_(a_.problem),
        scales_(a_.scales.get<Real>()) {
    const WorkItem item = parameters.order.at(ptx::block_index() / parameters.v_slices);
    const TileGrid& grid = parameters.query_tiles;
    // Under a causal mask the last queries have the most work, so they start first.
    const TilePlace at = grid.at(p_, item.entry, grid.slots - 1 - item.tile, Settings::kPacked);
    b_ = p_.entry(at.b, Settings::kPacked);
    head_ = item.unit;
    tile_ = at.tile;
    v_slice_ = ptx::block_index() % parameters.v_slices;
  }

  TRUEATTN_DEVICE void run() {
    if (first_query() >= b_.queries.count) return;
    begin();
    const QueryTileClasses<Settings::kSegments, Settings::kMaskKinds> classes(p_, a_.summaries, b_,
                                                                              head_, tile_);
    TileWalk walk(classes.first_tile(), classes.end_tile());
    const auto class_of = [&](int tile) { return classes.of(tile).bits; };
    for (Step step = walk.next(class_of); step.exists(); step = walk.next(class_of)) {
      Products x = multiply_keys(step.tile * kKeys);
      weigh(x, step);
      finish_copies();
      add_mma(output_, x.dots, columns_of(tiles_.v()));
      repeat<kOrder>([&](int n) {
        if (direction(n).t_v.present)
          add_mma(output_, x.moved[n], columns_of(Tiles::of_direction(n).v()));
      });
    }
    finish_copies();
    store_results();
  }

 private:
  TRUEATTN_DEVICE static int warp_row() { return ptx::warp_index() * kWarpRows; }
  TRUEATTN_DEVICE int first_query() const { return tile_ * Settings::kQueries; }
  TRUEATTN_DEVICE int query_at(int r) const { return first_query() + warp_row() + Scores::row(r); }
  TRUEATTN_DEVICE const Tangents& direction(int n) const { return parameters_.directions[n]; }

  TRUEATTN_DEVICE void begin() {
    const EntryRanges ranges(p_, b_);
    q_len_ = ranges.q_len;
    kv_len_ = ranges.kv_len;
    if (ptx::thread_index() < Settings::kQueries)
      tiles_.info().describe(p_, b_, head_, first_query() + ptx::thread_index(),
                             ptx::thread_index());
    if constexpr (Settings::kDimSlices == 1) copy_queries(0);
    output_.clear();
    repeat<Scores::kRowSlots>([&](int r) {
      rows_[r] = {{parameters_.saved.row_stats, b_, head_, query_at(r)}, {}, 0, 0};
      if (kOrder == 1 || query_at(r) >= b_.queries.count) return;
      repeat<kOrder>([&](int n) {
        rows_[r].t_lse[n] = *element<Real>(direction(n).t_lse, b_, head_, query_at(r));
      });
    });
  }

  TRUEATTN_DEVICE void copy_queries(int slice) const {
    copy_rows_of<Settings>(tiles_.q(), p_.q, b_, head_, q_len_, p_.dim, first_query(), slice);
    repeat<kOrder>([&](int n) {
      copy_rows_of<Settings>(Tiles::of_direction(n).q(), direction(n).t_q, b_, head_, q_len_,
                             p_.dim, first_query(), slice);
    });
  }

  TRUEATTN_DEVICE void copy_keys(int first_key, int slice) const {
    copy_keys_of<Settings>(tiles_.k(), p_.k, p_, b_, head_, kv_len_, p_.dim, first_key, slice,
                           p_.pages.k_stride);
    repeat<kOrder>([&](int n) {
      copy_keys_of<Settings>(Tiles::of_direction(n).k(), direction(n).t_k, p_, b_, head_, kv_len_,
                             p_.dim, first_key, slice);
    });
  }

  TRUEATTN_DEVICE void copy_values(int first_key) const {
    copy_keys_of<Settings>(tiles_.v(), p_.v, p_, b_, head_, kv_len_, p_.v_dim, first_key, v_slice_,
                           p_.pages.v_stride);
    repeat<kOrder>([&](int n) {
      copy_keys_of<Settings>(Tiles::of_direction(n).v(), direction(n).t_v, p_, b_, head_, kv_len_,
                             p_.v_dim, first_key, v_slice_);
    });
  }

  TRUEATTN_DEVICE void copy_terms(int first_key) const {
    if constexpr (Settings::kBias) {
      const auto* const bias = element<StoredOf<Settings::kBiasType>>(p_.bias, b_, head_);
      tiles_.bias().template copy<Settings::kThreads, Settings::kVectors>(
          bias_matrix<Settings::kBiasType>(p_, bias).from(first_query(), first_key));
    }
    if constexpr (Settings::kDropout)
      tiles_.copy_key_words(p_, element<u32>(p_.kv_dropout_words, b_, head_), kv_len_, first_key);
  }

  // The last step has read its keys and terms, but perhaps not yet its values. This one's values
  // arrive while the products run.
  TRUEATTN_DEVICE Products multiply_keys(int first_key) const {
    Products x{};
    const auto add = [&](Scores& sum, Tiles of_queries, Tiles of_keys) {
      add_mma(sum, rows_of(of_queries.q(), warp_row()), rows_of(of_keys.k()));
    };
    copy_terms(first_key);
#pragma unroll 1
    for (int slice = 0; slice < Settings::kDimSlices; ++slice) {
      if (slice > 0) ptx::sync_block();
      if constexpr (Settings::kDimSlices > 1) copy_queries(slice);
      copy_keys(first_key, slice);
      finish_copies();
      if (slice == Settings::kDimSlices - 1) copy_values(first_key);
      add(x.dots, tiles_, tiles_);
      repeat<kOrder>([&](int n) {
        const Tiles moved = Tiles::of_direction(n);
        if (direction(n).t_q.present) add(x.moved[n], moved, tiles_);
        if (direction(n).t_k.present) add(x.moved[n], tiles_, moved);
        if (kOrder == 2 && direction(n).t_q.present && direction(1 - n).t_k.present)
          add(x.second, moved, Tiles::of_direction(1 - n));
      });
    }
    return x;
  }

  TRUEATTN_DEVICE void weigh(Products& x, Step step) {
    const int first_key = step.tile * kKeys;
    const MaskBits mask(p_, a_.summaries, b_);
    const auto place = fragment_place<true>(
        tiles_.info(), warp_row(), first_key, [&] { return b_; },
        [&](int n) {
          return HeadAndQuery{head_, first_query() + n};
        },
        [&](int n, int word) {
          return mask.get(p_, a_.summaries, head_, first_query() + n, first_key / 32 + word);
        });
    const PairMarks<Settings, Scores> marks(tiles_, 0, step.tile_class(), p_, place);
    const AddedTangent<Settings> added[] = {{p_, direction(0), b_, head_},
                                            {p_, direction(kOrder - 1), b_, head_}};
    Scores logits = x.dots;
    Scores unused_slopes;
    tiles_.make_logits(
        logits, unused_slopes, 0, p_, scales_, place, nullptr,
        [&](int q, int k, const PairScore<Real>& pair) {
          Row& row = rows_[q];
          const auto tangent = [&](int n) -> PairTangent<Real> {
            return {x.moved[n].pair(q, k) * scales_.scale,
                    added[n].at(query_at(q), first_key + Scores::key(k), pair)};
          };
          const Real weight = query_at(q) < q_len_
                                  ? weight_of(marks.logit(q, k, pair), row.statistics.shift,
                                              row.statistics.log2_sum)
                                  : 0;
          const auto by = derivatives_at<Settings>(pair);
          const PairTangent<Real> u = tangent(0);
          TangentWeights<Real> weights = first_order_weights<Math>(weight, by.logit_tangent(0, u));
          if constexpr (kOrder == 2) {
            const PairTangent<Real> w = tangent(1);
            weights = second_order_weights<Math>(
                weight, by.logit_tangent(0, u) - row.t_lse[0],
                by.logit_tangent(1, w) - row.t_lse[1],
                by.second_logit_tangent(u, w, x.second.pair(q, k) * scales_.scale));
          }
          row.sum += weights.of_value;
          row.rounded_sum += widen<kType>(narrow<kType>(weights.of_value));
          x.dots.pair(q, k) = marks.if_kept(q, k, weights.of_value);
          repeat<kOrder>(
              [&](int n) { x.moved[n].pair(q, k) = marks.if_kept(q, k, weights.of_tangent[n]); });
        });
  }

  TRUEATTN_DEVICE Real sink_term(const Row& row) const {
    if (!p_.sinks.present || !row.statistics.has_logits) return 0;
    const Real weight =
        weight_of(sink_of<Real>(p_, b_, head_), row.statistics.shift, row.statistics.log2_sum);
    return sink_tangent(weight, kOrder, row.t_lse, [&](int n) {
      const Operand& t_sinks = direction(n).t_sinks;
      return t_sinks.present ? t_sinks.real<Real>(b_, head_) : 0;
    });
  }

  TRUEATTN_DEVICE static Real sum_of_row(Real x) {
    x += ptx::shuffle_xor(x, 1);
    return x + ptx::shuffle_xor(x, 2);
  }

  // The forward pass's output, before it was rounded.
  TRUEATTN_DEVICE Real output_at(int query, int column) const {
    if (query >= q_len_ || column >= p_.v_dim) return 0;
    const auto part = [&](const Operand& x) {
      return widen<kType>(*element<Stored>(x, b_, query, head_, column));
    };
    return part(parameters_.saved.out) +
           (size_of(kType) == 2 ? part(parameters_.saved.out_residue) : 0);
  }

  TRUEATTN_DEVICE void store_results() {
    const int first_column = v_slice_ * Settings::kVDim;
    repeat<Output::kRowSlots>([&](int r) {
      const int query = query_at(r);
      const Real of_sink = sink_term(rows_[r]);
      const Real t_lse = sum_of_row(rows_[r].sum) + of_sink;
      const Real taken = sum_of_row(rows_[r].rounded_sum) + of_sink;
      if (a_.outputs.lse.present && query < b_.queries.count && first_column == 0 &&
          Output::lane_column() == 0)
        ptx::store_global(element<Real>(a_.outputs.lse, b_, head_, query), t_lse);
      const bool sees_keys = rows_[r].statistics.has_logits && query < q_len_;
      repeat<Output::kColumnSlots>([&](int c) {
        const Real out = output_at(query, first_column + Output::column(c));
        output_.at(r, c) =
            sees_keys ? ptx::fma(-taken, out, output_.at(r, c) * scales_.keep_scale) : 0;
      });
    });
    store_rows(a_.outputs.out, first_column);
    if (!a_.outputs.out_residue.present) return;
    output_.transform([](Real x, int) { return rounding_residue<kType>(x); });
    store_rows(a_.outputs.out_residue, first_column);
  }

  TRUEATTN_DEVICE void store_rows(const Operand& to, int first_column) const {
    const auto row_address = [&](int r) {
      return query_at(r) < b_.queries.count
                 ? element<Stored>(to, b_, query_at(r), head_, first_column)
                 : nullptr;
    };
    store_fragment<kType, Settings::kVectors>(output_, row_address, p_.v_dim - first_column,
                                              to.stride[2]);
  }

  const PortableTangentParameters& parameters_;
  const ForwardArguments& a_;
  const Problem& p_;
  const Scales<Real>& scales_;
  Tiles tiles_;
  Entry b_;
  int head_, tile_, v_slice_;
  int q_len_, kv_len_;  // Without padding.
  Row rows_[Scores::kRowSlots];
  Output output_;
};

template <class Settings>
TRUEATTN_DEVICE void portable_tangent(const PortableTangentParameters& parameters) {
  PortableTangent<Settings>(parameters).run();
}

}  // namespace trueattn::cuda
