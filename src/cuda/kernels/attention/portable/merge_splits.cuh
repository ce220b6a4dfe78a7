// Merges what decoding made of each split of the keys, in the order of the splits.
#pragma once

#include "cuda/kernels/attention/portable/shapes.h"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/tiles/fragment_store.cuh"

namespace trueattn::cuda {

// A block for each row. Every warp weighs the splits by itself, a lane for every 32nd.
template <class Settings>
TRUEATTN_DEVICE void merge_splits(const PortableForwardParameters& parameters) {
  constexpr DType kType = Settings::kType;
  constexpr int kRounds = KeySplits::kMaxCount / kWarpSize;
  using Real = RealOf<kType>;
  const Problem& p = parameters.arguments.problem;
  const Outputs& outputs = parameters.arguments.outputs;
  const KeySplits& splits = parameters.splits;
  const int row = ptx::block_index();
  const int query = row % p.q_len;
  const int head = row / p.q_len % p.heads;
  const BatchIndex b = BatchIndex32::of(p.batch, row / p.q_len / p.heads);

  RowTotal<Real> totals[kRounds];
  RowTotal<Real> merged{-infinity<Real>(), 0};
  repeat<kRounds>([&](int i) {
    const int split = i * kWarpSize + ptx::lane_index();
    const auto* total = static_cast<const RowTotal<Real>*>(splits.totals) + i64{row} * splits.count;
    totals[i] = split < splits.count ? ptx::load_global<RowTotal<Real>>(total + split)
                                     : RowTotal<Real>{-infinity<Real>(), 0};
    merged.row_max = ptx::max(merged.row_max, totals[i].row_max);
  });
  repeat<5>([&](int i) {
    merged.row_max = ptx::max(merged.row_max, ptx::shuffle_xor(merged.row_max, 1 << i));
  });
  Real weights[kRounds];  // Negative for a split that wrote no output.
  repeat<kRounds>([&](int i) {
    const Real weight = weight_of<Real>(totals[i].row_max, usable_shift(merged.row_max), 0);
    merged.sum += weight * totals[i].sum;
    weights[i] = totals[i].sum == 0 ? -1 : weight;
  });
  repeat<5>([&](int i) { merged.sum += ptx::shuffle_xor(merged.sum, 1 << i); });
  const FinishedRow<Real> finished(merged, sink_of<Real>(p, b, head),
                                   parameters.arguments.scales.get<Real>());
  if (ptx::thread_index() == 0) finished.store_statistics(outputs, b, head, query);

  const Real* parts =
      static_cast<const Real*>(splits.outputs) + i64{row} * splits.count * splits.pitch;
  for (int first = ptx::warp_index() * kWarpSize; first < p.v_dim; first += Settings::kThreads) {
    const int column = first + ptx::lane_index();
    Real sum = 0;
    repeat<kRounds>([&](int i) {
      if (i * kWarpSize >= splits.count) return;
        // With all 32 loads in flight, their addresses would spill.
#pragma unroll 16
      for (int lane = 0; lane < kWarpSize; ++lane) {
        const Real weight = ptx::shuffle(weights[i], lane);
        const Real* part = parts + (i * kWarpSize + lane) * splits.pitch + column;
        sum = ptx::fma(weight, weight < 0 || column >= p.v_dim ? 0 : *part, sum);
      }
    });
    if (column >= p.v_dim) continue;
    const auto store = [&](const Operand& to, Real x) {
      ptx::store_global(element<StoredOf<kType>>(to, b, query, head, column), narrow<kType>(x));
    };
    const Real x = finished.normalize(sum);
    store(outputs.out, x);
    if (outputs.out_residue.present) store(outputs.out_residue, rounding_residue<kType>(x));
  }
}

}  // namespace trueattn::cuda
