// Merges what decoding made of each split of the keys, in the order of the splits.
#pragma once

#include "cuda/kernels/attention/portable/shapes.h"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/tiles/fragment_store.cuh"

namespace trueattn::cuda {

// A block for each row, and a thread for each column.
template <class Settings>
TRUEATTN_DEVICE void merge_splits(const MergeSplitsParameters& parameters) {
  constexpr DType kType = Settings::kType;
  constexpr int kAtOnce = 8;
  using Real = RealOf<kType>;
  const Problem& p = parameters.arguments.problem;
  const Outputs& outputs = parameters.arguments.outputs;
  const KeySplits& splits = parameters.splits;
  const int head = ptx::block_index() % p.heads;
  const TilePlace place = parameters.queries.at(p, ptx::block_index() / p.heads);
  const Entry b = p.entry(place.b, p.packed);
  const int query = place.tile;
  if (query >= b.queries.count) return;
  const auto count = static_cast<int>(ceil_div(EntryRanges(p, b).kv_len, splits.keys));
  const i64 first_part = splits.totals.offset(b, query, head);
  const auto* const totals = static_cast<const RowTotal<Real>*>(splits.totals.data) + first_part;
  const Real* const parts = static_cast<const Real*>(splits.outputs) + first_part * splits.pitch;

  for (int column = ptx::thread_index(); column < p.v_dim; column += Settings::kThreads) {
    RowTotal<Real> total{-infinity<Real>(), 0};
    Real sum = 0;
    for (int first = 0; first < count; first += kAtOnce) {
      RowTotal<Real> chunks[kAtOnce];
      Real values[kAtOnce];
      repeat<kAtOnce>([&](int i) {
        chunks[i] = first + i < count ? ptx::load_global<RowTotal<Real>>(totals + first + i)
                                      : RowTotal<Real>{-infinity<Real>(), 0};
      });
      repeat<kAtOnce>([&](int i) {
        values[i] = chunks[i].sum == 0 ? 0 : parts[i64{first + i} * splits.pitch + column];
      });
      repeat<kAtOnce>([&](int i) { sum = ChunkMerge<Real>(total, chunks[i]).add(sum, values[i]); });
    }
    const FinishedRow<Real> finished(total, sink_of<Real>(p, b, head),
                                     parameters.arguments.scales.get<Real>());
    if (column == 0) finished.store_statistics(outputs, b, head, query);
    const auto store = [&](const Operand& to, Real x) {
      ptx::store_global(element<StoredOf<kType>>(to, b, query, head, column), narrow<kType>(x));
    };
    const Real x = finished.normalize(sum);
    store(outputs.out, x);
    if (outputs.out_residue.present) store(outputs.out_residue, rounding_residue<kType>(x));
  }
}

}  // namespace trueattn::cuda
