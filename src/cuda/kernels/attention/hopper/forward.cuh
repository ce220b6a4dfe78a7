// The forward pass on Hopper. An item is a tile of one head's queries, and a step a tile of keys.
//
// The first warpgroup's warps plan, load Q and K, load V, and load the bias and the words.
// Each other warpgroup is a consumer of 64 queries.
#pragma once

#include "cuda/kernels/attention/hopper/logits.cuh"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/tiles/fragment_store.cuh"

namespace trueattn::cuda {
namespace hopper {

template <class Settings>
struct ForwardShared {
  static constexpr int kConsumers = Settings::kQueries / kGroupRows;
  using Bits = TileBits<Settings>;
  static constexpr bool kHasExtras = Settings::kBias || Bits::kExist;

  TRUEATTN_DEVICE static constexpr ForwardLayout at() {
    constexpr ForwardLayout kLayout(shape_of<Settings, false>(), Settings::kValueStages);
    return kLayout;
  }

  using Schedule = ScheduleLayout<at().control.offset, Settings::kPacked>;
  using QPipeline = Pipeline<Schedule::kEnd, Settings::kOwnStages>;
  using KPipeline = Pipeline<QPipeline::kEnd, ForwardLayout::kKeyStages>;
  using VPipeline = Pipeline<KPipeline::kEnd, Settings::kValueStages>;
  using ExtrasPipeline = Pipeline<VPipeline::kEnd, Settings::kStages>;
  using Filter = PaddingFilter<ExtrasPipeline::kEnd>;
  static_assert(Filter::kEnd <= at().control.end());

  using QTile = PanelTile<Settings::kQueries, Settings::kDim>;
  using KTile = PanelTile<Settings::kKeys, Settings::kDim>;
  using VTile = PanelTile<Settings::kKeys, Settings::kVDim>;

  TRUEATTN_DEVICE static QTile q(u32 n) { return {stage_of(at().q, n)}; }
  TRUEATTN_DEVICE static KTile k(u32 n) { return {stage_of(at().k, n)}; }
  TRUEATTN_DEVICE static VTile v(u32 n) { return {stage_of(at().v, n)}; }
  TRUEATTN_DEVICE static BiasTile<Settings> bias(u32 n) { return {stage_of(at().bias, n)}; }
  TRUEATTN_DEVICE static Bits bits(u32 n) { return Bits(stage_of(at().bits, n)); }
  TRUEATTN_DEVICE static QueryInfo<Settings, Settings::kQueries, false> info() {
    return {stage_of(at().info, 0)};
  }

  TRUEATTN_DEVICE static void init() {
    constexpr int kReaders = kConsumers * kGroupWarps;
    Schedule::init(kReaders + (kHasExtras ? 3 : 2));
    QPipeline::init(1, kReaders);
    KPipeline::init(1, kReaders);
    VPipeline::init(1, kReaders);
    if constexpr (kHasExtras) {
      ExtrasPipeline::init((Settings::kBias ? 1 : 0) + Bits::kArrivals, kReaders);
    }
    Filter::init();
  }
};

template <class Settings>
class ForwardProducer {
  using Shared = ForwardShared<Settings>;

 public:
  TRUEATTN_DEVICE explicit ForwardProducer(const ForwardParameters& parameters)
      : in_(parameters), p_(parameters.arguments.problem) {}

  TRUEATTN_DEVICE void run(int warp) {
    if (warp == 0) {
      plan();
    } else if (warp == 1) {
      load_queries_and_keys();
    } else if (warp == 2) {
      load_values();
    } else if constexpr (Shared::kHasExtras) {
      load_extras();
    }
  }

 private:
  TRUEATTN_DEVICE void plan() {
    TileScheduler<typename Shared::Schedule> scheduler;
    scheduler.run(in_.order, in_.tickets, [&](WorkItem work) {
      // Causal attention's last tiles take longest, so they start first.
      const TilePlace at =
          in_.query_tiles.at(p_, work.entry, in_.order.tiles - 1 - work.tile, Settings::kPacked);
      const int tile = at.tile;
      scheduler.set_entry(p_, at.b);
      const Entry b = scheduler.entry(p_);
      const QueryTileClasses<Settings::kSegments, Settings::kMaskKinds> classes(
          p_, in_.arguments.summaries, b, work.unit, tile);
      scheduler.post(
          {{}, work.unit, tile, EntryRanges(p_, b).kv_len},
          TileWalk(classes.first_tile(), classes.end_tile()),
          [&](int key_tile) { return classes.of(key_tile).bits; },
          [](Step step) {
            return ScheduledStep{step, 0, 0};
          });
    });
  }

  TRUEATTN_DEVICE void load_queries_and_keys() {
    ptx::prefetch_tensor_map(in_.maps.q);
    ptx::prefetch_tensor_map(in_.maps.k);
    schedule_.for_each_visible_item([&](u32 visible) {
      const Item item = schedule_.item();
      const Entry b = schedule_.entry(p_);
      const Plane keys = in_.planes.k.at(KeySource(p_, b, item.head));
      Shared::QPipeline::wait_until_free(visible);
      fill(Shared::QPipeline::full(visible), Shared::QTile::kLoadedBytes, [&](u32 barrier) {
        Shared::q(visible).load(in_.maps.q, in_.planes.q.of_queries(b, item.head),
                                item.tile * Settings::kQueries, 0, barrier);
      });
      schedule_.for_each_step([&](ScheduledStep step, u32 n) {
        Shared::KPipeline::wait_until_free(n);
        fill(Shared::KPipeline::full(n), Shared::KTile::kLoadedBytes, [&](u32 barrier) {
          Shared::k(n).load(in_.maps.k, keys, step.tile() * Settings::kKeys, 0, barrier);
        });
      });
    });
  }

  // Padding in Q and K only reaches scores that are hidden, so V alone is filtered.
  TRUEATTN_DEVICE void load_values() {
    ptx::prefetch_tensor_map(in_.maps.v);
    typename Shared::Filter filter;
    schedule_.for_each_visible_item([&](u32) {
      const Item item = schedule_.item();
      const Plane plane = in_.planes.v.at(KeySource(p_, schedule_.entry(p_), item.head));
      schedule_.for_each_step([&](ScheduledStep step, u32 n) {
        const int key = step.tile() * Settings::kKeys;
        Shared::VPipeline::wait_until_free(n);
        filter.fill(
            Shared::VPipeline::full(n), Shared::VTile::kLoadedBytes,
            [&](u32 barrier) { Shared::v(n).load(in_.maps.v, plane, key, 0, barrier); }, key,
            item.real_keys, p_.kv_tokens - plane.first_row, Shared::v(n));
      });
    });
  }

  TRUEATTN_DEVICE void load_extras() {
    if constexpr (Settings::kBias) ptx::prefetch_tensor_map(in_.maps.bias);
    schedule_.for_each_visible_item([&](u32) {
      schedule_.for_each_step([&](ScheduledStep step, u32 n) {
        const Item item = schedule_.item();
        const int query = item.tile * Settings::kQueries;
        const int key = step.tile() * Settings::kKeys;
        const u32 full = Shared::ExtrasPipeline::full(n);
        Shared::ExtrasPipeline::wait_until_free(n);
        if constexpr (Settings::kBias) {
          fill(full, BiasTile<Settings>::kLoadedBytes, [&](u32 barrier) {
            Shared::bias(n).load(in_.maps.bias, in_.planes.bias.at(schedule_.entry(p_), item.head),
                                 Settings::kBiasByQuery ? query : 0, key, barrier);
          });
        }
        if constexpr (Shared::Bits::kExist) {
          Shared::bits(n).load(p_, in_.arguments.summaries, schedule_.entry(p_), item.head, query,
                               key, step.step.tile_class(), full);
        }
      });
    });
    if constexpr (Shared::Bits::kExist) Shared::Bits::finish_loading();
  }

  const ForwardParameters& in_;
  const Problem& p_;
  ScheduleReader<typename Shared::Schedule> schedule_;
};

// Consumers issue their MMAs in turn, so that the others' softmax runs while the matrix units
// are busy with one's.
template <int Consumers>
class PingPong {
 public:
  TRUEATTN_DEVICE explicit PingPong(int consumer) : consumer_(consumer) {
    if (consumer == Consumers - 1) pass();
  }

  TRUEATTN_DEVICE void take() const { ptx::sync_barrier(1 + consumer_, 2 * kGroupThreads); }
  TRUEATTN_DEVICE void pass() const {
    ptx::arrive_at_barrier(consumer_ == Consumers - 1 ? 1 : 2 + consumer_, 2 * kGroupThreads);
  }

  // Leaves no arrival pending.
  TRUEATTN_DEVICE void finish() const {
    if (consumer_ == 0) take();
  }

 private:
  int consumer_;
};

template <class Settings>
class ForwardConsumer {
  using Shared = ForwardShared<Settings>;
  using Scores = WarpFragment<Settings::kKeys>;
  using Output = WarpFragment<Settings::kVDim>;
  using Softmax = OnlineSoftmax<Settings, Scores::kRowSlots>;
  static constexpr DType kType = Settings::kType;

 public:
  TRUEATTN_DEVICE ForwardConsumer(const ForwardParameters& parameters, int consumer, int warp)
      : a_(parameters.arguments),
        p_(a_.problem),
        consumer_(consumer),
        warp_(warp),
        ping_pong_(consumer) {}

  TRUEATTN_DEVICE void run() {
    schedule_.for_each_item([&](bool visible) TRUEATTN_INLINED {
      const int first_query = schedule_.item().tile * Settings::kQueries + consumer_ * kGroupRows;
      if (uniform(first_query) < uniform_query_count()) {
        Output out;
        out.clear();
        Softmax softmax;
        if (visible) attend(out, softmax);
        store(out, softmax);
      } else if (visible) {
        keep_pace();
      }
      visible_items_ += visible ? 1 : 0;
    });
    ping_pong_.finish();
  }

 private:
  // Each step's softmax runs during the MMA of the previous step's weights with V.
  TRUEATTN_DEVICE void attend(Output& out, Softmax& softmax) {
    RegisterOperand<kType, Settings::kKeys> weights;
    const auto start_values = [&](u32 n) {
      Shared::VPipeline::wait_until_full(n);
      start_adding_wgmma<kType>(out.tile[0], weights.step, over_rows(Shared::v(n)));
    };
    const auto finish_values = [&](u32 n) {
      finish_wgmma<0>(out.tile[0], weights.step);
      Shared::VPipeline::release(n);
    };

    describe_queries();
    ScheduledStep step = schedule_.next_step();
    {
      Scores scores;
      Shared::QPipeline::wait_until_full(visible_items_);
      Shared::KPipeline::wait_until_full(schedule_.step_number());
      start_scores(scores);
      finish_wgmma<0>(scores.tile[0]);
      release_scores_operands(step);
      weigh(scores, softmax, step);
      weights.set(scores);
    }
    while (step.last == 0) {
      step = schedule_.next_step();
      Scores scores;
      Shared::KPipeline::wait_until_full(schedule_.step_number());
      ping_pong_.take();
      start_scores(scores);
      start_values(schedule_.step_number() - 1);
      ping_pong_.pass();
      finish_wgmma<1>(scores.tile[0]);
      release_scores_operands(step);
      weigh(scores, softmax, step);
      Shared::VPipeline::compute_first(scores.tile[0], schedule_.step_number() - 1);
      finish_values(schedule_.step_number() - 1);
      weights.set(scores);
      if (softmax.has_decayed()) softmax.rescale(out);
    }
    start_values(schedule_.step_number());
    finish_values(schedule_.step_number());
  }

  // For a consumer whose queries all lie past the end.
  TRUEATTN_DEVICE void keep_pace() {
    Shared::QPipeline::wait_until_full(visible_items_);
    bool first = true;
    schedule_.for_each_step([&](ScheduledStep step, u32 n) TRUEATTN_INLINED {
      if (!first) {
        ping_pong_.take();
        ping_pong_.pass();
      }
      first = false;
      Shared::KPipeline::wait_until_full(n);
      release_scores_operands(step);
      if constexpr (Shared::kHasExtras) {
        Shared::ExtrasPipeline::wait_until_full(n);
        Shared::ExtrasPipeline::release(n);
      }
      Shared::VPipeline::wait_until_full(n);
      Shared::VPipeline::release(n);
    });
  }

  // A warp writes and reads the info of its own rows alone.
  TRUEATTN_DEVICE void describe_queries() const {
    if (ptx::lane_index() < kWarpRows) {
      const Item item = schedule_.item();
      const int row = first_row() + ptx::lane_index();
      Shared::info().describe(p_, schedule_.entry(p_), item.head,
                              item.tile * Settings::kQueries + row, row);
    }
    ptx::sync_warp();
  }

  TRUEATTN_DEVICE void start_scores(Scores& scores) const {
    start_wgmma<kType, Settings::kDepth>(
        scores.tile[0], over_columns(Shared::q(visible_items_), consumer_ * kGroupRows),
        over_columns(Shared::k(schedule_.step_number())));
  }

  TRUEATTN_DEVICE void release_scores_operands(ScheduledStep step) const {
    Shared::KPipeline::release(schedule_.step_number());
    if (step.last != 0) Shared::QPipeline::release(visible_items_);
  }

  TRUEATTN_DEVICE static void release_extras(u32 n) {
    ptx::fence_async_shared();
    Shared::ExtrasPipeline::release(n);
  }

  // From dot products to the weights that multiply V.
  TRUEATTN_DEVICE void weigh(Scores& scores, Softmax& softmax, ScheduledStep step) const {
    const u32 n = schedule_.step_number();
    if constexpr (Shared::kHasExtras) Shared::ExtrasPipeline::wait_until_full(n);
    const Item item = Settings::kNeedsPlace ? schedule_.item() : Item{};
    const Corner corner{first_row(), 0};
    const auto place =
        place_of(p_, Shared::info(), Shared::bits(n), schedule_, item.head,
                 {item.tile * Settings::kQueries, step.tile() * Settings::kKeys}, corner);
    if constexpr (!Settings::kRawScores) {
      const Strip<BiasTile<Settings>, Settings::kBiasType, false> bias(Shared::bias(n),
                                                                       first_row());
      Scores unused_slopes;
      to_logits<Settings>(scores, unused_slopes, p_, a_.scales.narrow, place,
                          [&](int column) { return bias.load(column); });
    }
    if constexpr (Settings::kBias && !Shared::Bits::kExist) release_extras(n);
    hide<Settings>(scores, -infinity<float>(), step.step.tile_class(), p_, place);
    if constexpr (Settings::kMask && !Settings::kDropout) release_extras(n);
    softmax.advance(scores, a_.scales.narrow);

    if constexpr (Settings::kDropout) {
      draw_dropout<Scores>(
          p_, Shared::info(), Shared::bits(n), corner,
          [&](int q, int k, bool kept) { scores.pair(q, k) = kept ? scores.pair(q, k) : 0; });
      release_extras(n);
    }
  }

  TRUEATTN_DEVICE void store(Output& out, const Softmax& softmax) const {
    const Item item = schedule_.item();
    const Entry b = schedule_.entry(p_);
    const auto query = [&](int r) {
      return item.tile * Settings::kQueries + first_row() + Output::row(r);
    };
    const auto sink = sink_of<float>(p_, b, item.head);
    FinishedRow<float> rows[Output::kRowSlots];
    repeat<Output::kRowSlots>([&](int r) {
      rows[r] = {softmax.total(r, a_.scales.narrow), sink, a_.scales.narrow};
      if (Output::lane_column() == 0 && query(r) < b.queries.count) {
        rows[r].store_statistics(a_.outputs, b, item.head, query(r));
      }
    });
    const auto store_to = [&](const Operand& to) {
      const auto row_address = [&](int r) {
        return query(r) < b.queries.count ? element<u16>(to, b, query(r), item.head) : nullptr;
      };
      store_fragment<kType, Settings::kVectors>(out, row_address, p_.v_dim, to.stride[2]);
    };
    out.transform([&](float x, int r) { return rows[r].normalize(x); });
    store_to(a_.outputs.out);
    if (a_.outputs.out_residue.present) {
      out.transform([](float x, int) { return rounding_residue<kType>(x); });
      store_to(a_.outputs.out_residue);
    }
  }

  TRUEATTN_DEVICE int uniform_query_count() const {
    return Settings::kPacked ? uniform(schedule_.entry(p_).queries.count) : p_.q_len;
  }

  // The warp's, within the tile.
  TRUEATTN_DEVICE int first_row() const { return consumer_ * kGroupRows + warp_ * kWarpRows; }

  const ForwardArguments& a_;
  const Problem& p_;
  int consumer_, warp_;
  PingPong<Shared::kConsumers> ping_pong_;
  ScheduleReader<typename Shared::Schedule> schedule_;
  u32 visible_items_ = 0;
};

}  // namespace hopper

template <class Settings>
TRUEATTN_DEVICE void hopper_forward(const hopper::ForwardParameters& parameters) {
  using Shared = hopper::ForwardShared<Settings>;
  hopper::specialize_warps<Shared::kConsumers, Shared::kConsumers == 2 ? 232 : 160>(
      [] { Shared::init(); },
      [&](int warp) { hopper::ForwardProducer<Settings>(parameters).run(warp); },
      [&](int consumer, int warp) TRUEATTN_INLINED {
        hopper::ForwardConsumer<Settings>(parameters, consumer, warp).run();
      });
}

}  // namespace trueattn::cuda
