// The backward pass on Hopper. An item is a tile of keys, and a step a tile of one head's queries.
//
// Consumers work transposed, with keys as rows, so that the weights and their gradient stay in
// registers as the left sides of dV and dK. Each of the two has 64 keys. Where dK and dV do not fit
// in one's registers together, both have the same keys and make one of them each.
#pragma once

#include "cuda/kernels/attention/hopper/backward_producer.cuh"
#include "cuda/kernels/attention/softmax.cuh"

namespace trueattn::cuda {
namespace hopper {

template <class Settings, bool MakesDk, bool MakesDv>
class BackwardConsumer {
  using Shared = BackwardShared<Settings>;
  static constexpr DType kType = Settings::kType;
  static constexpr int kQueries = Settings::kQueries;
  static constexpr bool kStores = MakesDk && Settings::kStoresScores;
  static constexpr int kBothConsumers = 1;  // A named barrier. Each one's own follows.

  template <int Queries>
  using Scores = WarpFragment<Queries, true>;
  using Operand = RegisterOperand<kType, kQueries>;
  using ScoreStrip = Strip<typename Shared::ScoreTile, kType, true>;

 public:
  TRUEATTN_DEVICE BackwardConsumer(const BackwardParameters& parameters, int consumer, int warp)
      : in_(parameters),
        a_(parameters.arguments),
        p_(a_.problem),
        consumer_(consumer),
        warp_(warp) {}

  TRUEATTN_DEVICE void run() {
    schedule_.for_each_item([&](bool visible) TRUEATTN_INLINED {
      d_k_.clear();
      d_v_.clear();
      if (visible) {
        Shared::KeyPipeline::wait_until_full(visible_items_);
        schedule_.for_each_step([&](ScheduledStep step, u32 n)
                                    TRUEATTN_INLINED { work(step, uniform(n)); });
        Shared::KeyPipeline::release(visible_items_++);
      }
      store();
    });
  }

 private:
  TRUEATTN_DEVICE void work(ScheduledStep step, u32 n) {
    Operand weights, d_dots;
    Shared::StepPipeline::wait_until_full(n);
    make_operands(weights, d_dots, step, n);

    if constexpr (MakesDv) {
      start_adding_wgmma<kType>(d_v_.tile[0], weights.step, over_rows(Shared::d_out(n)));
    }
    if constexpr (MakesDk && !Settings::kMakesDq) {
      start_adding_wgmma<kType>(d_k_.tile[0], d_dots.step, over_rows(Shared::q(n)));
    }
    // Shows dS to wgmma and TMA, and ends the reads of the bias and statistics that TMA refills.
    ptx::fence_async_shared();
    if constexpr (Settings::kMakesDq) {
      ptx::sync_barrier(kBothConsumers, kBackwardConsumers * kGroupThreads);
      if constexpr (kStores) start_storing_scores(step, n);
      WarpFragment<Shared::kDqColumns> d_q;
      start_wgmma<kType, Settings::kKeys>(
          d_q.tile[0], over_columns(Shared::d_dots(n), Shared::d_q_row(consumer_)),
          over_rows(Shared::k(visible_items_), Shared::d_q_column(consumer_)));
      start_adding_wgmma<kType>(d_k_.tile[0], d_dots.step, over_rows(Shared::q(n)));
      finish_wgmma<1>(d_q.tile[0]);
      hand_over(d_q, n);
    } else if constexpr (kStores) {
      ptx::sync_barrier(kBothConsumers + 1 + consumer_, kGroupThreads);
      start_storing_scores(step, n);
    }

    ptx::wgmma_wait<0>();
    if constexpr (MakesDk) pin(d_k_.tile[0], d_dots.step);
    if constexpr (MakesDv) pin(d_v_.tile[0], weights.step);
    if constexpr (kStores) ptx::wait_until_stores_have_read();
    Shared::StepPipeline::release(n);
  }

  // The weights after dropout, and the gradient of the dot products but for the scale.
  TRUEATTN_DEVICE void make_operands(Operand& weights, Operand& d_dots, ScheduledStep step,
                                     u32 n) const {
    Scores<kQueries> scores, d_weights;
    start_wgmma<kType, Settings::kDepth>(scores.tile[0],
                                         over_columns(Shared::k(visible_items_), group_key()),
                                         over_columns(Shared::q(n)));
    if constexpr (MakesDk) {
      start_wgmma<kType, Settings::kVDepth>(d_weights.tile[0],
                                            over_columns(Shared::v(visible_items_), group_key()),
                                            over_columns(Shared::d_out(n)));
    }
    // The exponentials run during the second MMA. The logits' slopes would then need a third
    // fragment, so it waits for both and takes a few queries at a time.
    constexpr int kPart = Settings::kHasSlope ? 16 : kQueries;
    constexpr bool kOverlaps = MakesDk && !Settings::kHasSlope;
    finish_wgmma<kOverlaps ? 1 : 0>(scores.tile[0]);
    if constexpr (MakesDk && !kOverlaps) pin(d_weights.tile[0]);
    repeat<kQueries / kPart>([&](int i) TRUEATTN_INLINED {
      const int first = i * kPart;
      Scores<kPart> part = columns_of<kPart>(scores, first);
      Scores<kPart> slopes;
      weigh(part, slopes, first, step, n);
      if constexpr (kOverlaps) finish_wgmma<0>(d_weights.tile[0]);
      // Each piece's stores keep the next one's loads from taking registers early.
      constexpr int kPiece = lesser(kPart, kQueries == 128 ? 32 : 64);
      repeat<kPart / kPiece>([&](int j) TRUEATTN_INLINED {
        const int query = first + j * kPiece;
        Scores<kPiece> piece = columns_of<kPiece>(part, j * kPiece);
        Scores<kPiece> d_piece, piece_slopes;
        if constexpr (MakesDk) d_piece = columns_of<kPiece>(d_weights, query);
        if constexpr (Settings::kHasSlope) piece_slopes = slopes;
        differentiate(piece, d_piece, query, n);
        if constexpr (MakesDv) weights.set(piece, query);
        if constexpr (MakesDk) keep_gradient(d_dots, d_piece, piece_slopes, query, n);
      });
    });
  }

  // From dot products to the weights before dropout. `first` is the part's first query.
  template <class F>
  TRUEATTN_DEVICE void weigh(F& scores, F& slopes, int first, ScheduledStep step, u32 n) const {
    const Strip<BiasTile<Settings>, Settings::kBiasType, true> bias(Shared::bias(n), warp_key());
    const Item item = schedule_.item();
    const auto place =
        place_of(p_, Shared::info(n), Shared::bits(n), schedule_, item.head + step.head,
                 {step.tile() * kQueries, item.tile * Settings::kKeys}, {first, warp_key()});
    to_logits<Settings>(
        scores, slopes, p_, a_.scales.narrow, place,
        [&](int column) { return bias.load(first + column); }, MakesDk ? &a_ : nullptr);
    repeat<F::kQuerySlots / 2>([&](int i) {
      const auto shift = statistics<F>(Shared::Info::layout().shift, first, 2 * i, n);
      const auto log2_sum = statistics<F>(Shared::Info::layout().log2_sum, first, 2 * i, n);
      repeat<2 * F::kKeySlots>([&](int j) {
        float& x = scores.pair(2 * i + j % 2, j / 2);
        x = weight_of(x, shift[j % 2], log2_sum[j % 2]);
      });
    });
    // With these branches after them, ptxas cannot put the exponentials off until the next wait.
    if (Settings::kSegments && step.step.tile_class().bits == TileClass::kVisible) return;
    hide<Settings>(scores, 0.0F, step.step.tile_class(), p_, place);
  }

  // Applies dropout to the weights, and turns their gradient into that of the logits.
  template <class F>
  TRUEATTN_DEVICE void differentiate(F& weights, F& gradient, int first, u32 n) const {
    Packed<float, 2> row_terms;
    const auto body = [&](int q, int k, bool kept) {
      if constexpr (MakesDk) {
        if (q % 2 == 0 && k == 0) {
          row_terms = statistics<F>(Shared::Info::layout().row_term, first, q, n);
        }
        gradient.pair(q, k) = logit_gradient(weights.pair(q, k), kept ? gradient.pair(q, k) : 0,
                                             row_terms[q % 2], a_.scales.narrow);
      }
      weights.pair(q, k) = kept ? weights.pair(q, k) : 0;
    };
    if constexpr (Settings::kDropout) {
      draw_dropout<F>(p_, Shared::info(n), Shared::bits(n), {first, warp_key()}, body);
    } else {
      F::for_pairs([&](int q, int k) { body(q, k, true); });
    }
  }

  // Those of query slot q, which is even, and of the next.
  template <class F>
  TRUEATTN_DEVICE static Packed<float, 2> statistics(int array, int first, int q, u32 n) {
    return ptx::load_shared<Packed<float, 2>>(Shared::info(n).address + array +
                                              (first + F::query(q)) * sizeof(float));
  }

  // Rounds the logits' gradient for dK, and leaves in shared memory what dQ and the bias need.
  template <class F>
  TRUEATTN_DEVICE void keep_gradient(Operand& d_dots, F& gradient, const F& slopes, int first,
                                     u32 n) const {
    const auto store_in = [&](typename Shared::ScoreTile tile) {
      RegisterOperand<kType, F::kColumns> rounded;
      rounded.set(gradient);
      ScoreStrip(tile, warp_key()).store(rounded, first);
    };
    if constexpr (Settings::kStoresBeforeSlope) store_in(Shared::d_scores(n));
    if constexpr (Settings::kHasSlope) apply_slopes<Settings>(gradient, slopes);
    if constexpr (Settings::kMakesDq || (kStores && !Settings::kStoresBeforeSlope)) {
      store_in(Shared::d_dots(n));
    }
    d_dots.set(gradient, first);
  }

  // A consumer's keys are one panel of the tile.
  TRUEATTN_DEVICE void start_storing_scores(ScheduledStep step, u32 n) const {
    if (warp_ != 0) return;
    const Item item = schedule_.item();
    BatchIndex b = schedule_.entry(p_);
    repeat<kMaxBatchAxes>([&](int axis) { b.at[axis] -= a_.slab.first_entry.at[axis]; });
    const Plane plane = in_.planes.d_scores.at(b, item.head + step.head - a_.slab.first_head);
    if (ptx::elect_lane()) {
      ptx::tma_store(in_.maps.d_scores,
                     item.tile * Settings::kKeys - a_.slab.first_key + group_key(),
                     step.tile() * kQueries, plane.head, plane.entry,
                     Shared::d_scores(n).address(0, group_key()));
      ptx::commit_stores();
    }
  }

  // Leaves a block of dQ in register order for the warp that adds it.
  template <class F>
  TRUEATTN_DEVICE void hand_over(const F& d_q, u32 n) const {
    constexpr int kWarpBytes = Shared::kDqBytes / kGroupWarps;
    const u32 use = Shared::d_q_use(n, consumer_);
    const u32 to = Shared::d_q(consumer_) + warp_ * kWarpBytes + ptx::lane_index() * 16;
    Shared::DqPipeline::wait_until_free(use);
    repeat<F::kColumns / 8>([&](int i) {
      const float(&four)[4] = d_q.tile[0][i];
      ptx::store_shared(to + i * kWarpSize * 16,
                        Packed<float, 4>{{four[0], four[1], four[2], four[3]}});
    });
    ptx::fence_async_shared();
    arrive_as_warp(Shared::DqPipeline::full(use));
  }

  TRUEATTN_DEVICE void store() {
    const Item item = schedule_.item();
    const auto place = [&](int columns) {
      return KeyGradientPlace{schedule_.entry(p_),
                              item.head,
                              in_.heads_per_block,
                              item.tile * Settings::kKeys + warp_key(),
                              0,
                              columns};
    };
    // Even unused, the wait for a turn costs the main loop registers.
    const auto shared = [](const KeyGradientSums& sums) {
      return Settings::kSharesKeys ? sums : KeyGradientSums{};
    };
    const Scales<float>& scales = a_.scales.narrow;
    if constexpr (MakesDv) {
      store_key_gradient<kType, Settings::kVectors>(d_v_, scales.keep_scale, a_.gradients.d_v,
                                                    shared(a_.d_v_sums), a_, place(p_.v_dim));
    }
    if constexpr (MakesDk) {
      store_key_gradient<kType, Settings::kVectors>(d_k_, scales.scale, a_.gradients.d_k,
                                                    shared(a_.d_k_sums), a_, place(p_.dim));
    }
  }

  // The consumer's and the warp's first key, within the tile.
  TRUEATTN_DEVICE int group_key() const { return MakesDk && MakesDv ? consumer_ * kGroupRows : 0; }
  TRUEATTN_DEVICE int warp_key() const { return group_key() + warp_ * kWarpRows; }

  const BackwardParameters& in_;
  const BackwardArguments& a_;
  const Problem& p_;
  int consumer_, warp_;
  ScheduleReader<typename Shared::Schedule> schedule_;
  u32 visible_items_ = 0;
  WarpFragment<Settings::kDim> d_k_;
  WarpFragment<Settings::kVDim> d_v_;
};

// A consumer's share, chosen for the fewest spills. The scheduler needs more for a mask or a pack.
template <class Settings>
TRUEATTN_DEVICE constexpr int backward_registers() {
  constexpr int kColumns = Settings::kDim + Settings::kVDim;
  if (kColumns == 64) return 224;
  return kColumns == 256 && Settings::kMakesDq && !Settings::kMaskKinds && !Settings::kPacked ? 240
                                                                                              : 232;
}

}  // namespace hopper

template <class Settings>
TRUEATTN_DEVICE void hopper_backward(const hopper::BackwardParameters& parameters) {
  using hopper::BackwardConsumer;
  hopper::specialize_warps<hopper::kBackwardConsumers, hopper::backward_registers<Settings>()>(
      [] { hopper::BackwardShared<Settings>::init(); },
      [&](int warp) { hopper::BackwardProducer<Settings>(parameters).run(warp); },
      [&](int consumer, int warp) TRUEATTN_INLINED {
        if constexpr (Settings::kKeys > hopper::kGroupRows) {
          BackwardConsumer<Settings, true, true>(parameters, consumer, warp).run();
        } else if (consumer == 0) {
          BackwardConsumer<Settings, false, true>(parameters, consumer, warp).run();
        } else {
          BackwardConsumer<Settings, true, false>(parameters, consumer, warp).run();
        }
      });
}

}  // namespace trueattn::cuda
