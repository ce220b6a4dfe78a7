// The buffers and barriers that the warps of a backward block share.
#pragma once

#include "cuda/kernels/attention/hopper/logits.cuh"

namespace trueattn::cuda::hopper {

template <class Settings>
struct BackwardShared {
  static constexpr ScoreUses kUses{Settings::kMakesDq, Settings::kStoresScores,
                                   Settings::kStoresBeforeSlope};
  static constexpr int kConsumerWarps = kBackwardConsumers * kGroupWarps;
  static constexpr int kDqColumns = d_q_block_columns(shape_of<Settings, true>());
  static constexpr int kDqBytes = kGroupRows * kDqColumns * sizeof(float);

  TRUEATTN_DEVICE static constexpr BackwardLayout at() {
    constexpr BackwardLayout kLayout(shape_of<Settings, true>(), kUses);
    return kLayout;
  }

  using Schedule = ScheduleLayout<at().control.offset, Settings::kPacked>;
  using KeyPipeline = Pipeline<Schedule::kEnd, Settings::kOwnStages>;
  using StepPipeline = Pipeline<KeyPipeline::kEnd, Settings::kStages>;
  using DqPipeline = Pipeline<StepPipeline::kEnd, kBackwardConsumers>;
  using Filter = PaddingFilter<DqPipeline::kEnd>;
  static_assert(Filter::kEnd <= at().control.end());

  using KTile = PanelTile<Settings::kKeys, Settings::kDim>;
  using VTile = PanelTile<Settings::kKeys, Settings::kVDim>;
  using QTile = PanelTile<Settings::kQueries, Settings::kDim>;
  using OutTile = PanelTile<Settings::kQueries, Settings::kVDim>;
  using ScoreTile = PanelTile<Settings::kQueries, Settings::kKeys>;
  using Bits = TileBits<Settings>;
  using Info = QueryInfo<Settings, Settings::kQueries, true>;

  TRUEATTN_DEVICE static KTile k(u32 n) { return {stage_of(at().k, n)}; }
  TRUEATTN_DEVICE static VTile v(u32 n) { return {stage_of(at().v, n)}; }
  TRUEATTN_DEVICE static QTile q(u32 n) { return {stage_of(at().q, n)}; }
  TRUEATTN_DEVICE static OutTile d_out(u32 n) { return {stage_of(at().d_out, n)}; }
  TRUEATTN_DEVICE static BiasTile<Settings> bias(u32 n) { return {stage_of(at().bias, n)}; }
  TRUEATTN_DEVICE static ScoreTile d_scores(u32 n) { return {stage_of(at().d_scores, n)}; }
  TRUEATTN_DEVICE static ScoreTile d_dots(u32 n) { return {stage_of(at().d_dots, n)}; }
  TRUEATTN_DEVICE static Bits bits(u32 n) { return Bits(stage_of(at().bits, n)); }
  TRUEATTN_DEVICE static Info info(u32 n) { return {stage_of(at().info, n)}; }

  // Each consumer always takes the same stage of DqPipeline.
  TRUEATTN_DEVICE static u32 d_q_use(u32 n, int consumer) {
    return n * kBackwardConsumers + consumer;
  }
  TRUEATTN_DEVICE static u32 d_q(int consumer) { return stage_of(at().d_q, consumer); }

  // The corner of a consumer's block of dQ, within the tile.
  TRUEATTN_DEVICE static int d_q_row(int consumer) {
    return Settings::kQueries == kGroupRows ? 0 : consumer * kGroupRows;
  }
  TRUEATTN_DEVICE static int d_q_column(int consumer) {
    return Settings::kQueries == kGroupRows ? consumer * kDqColumns : 0;
  }

  TRUEATTN_DEVICE static void init() {
    Schedule::init(kConsumerWarps + 1 + (Settings::kMakesDq ? kBackwardConsumers : 0));
    KeyPipeline::init(1, kConsumerWarps);
    StepPipeline::init(1 + Bits::kArrivals, kConsumerWarps);
    DqPipeline::init(kGroupWarps, 1);
    Filter::init();
  }
};

}  // namespace trueattn::cuda::hopper
