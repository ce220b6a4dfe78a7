// The portable forward kernel. A block owns a tile of rows and walks the visible key tiles.
//
// The rows are one head's queries. In decoding they are all queries of all heads that share a key
// head, and a block walks only one split of the keys. A row-invariant or packed call makes each
// split one chunk, or folds the same chunks one after another.
#pragma once

#include "cuda/kernels/attention/portable/tiles.cuh"
#include "cuda/kernels/tiles/fragment_store.cuh"

namespace trueattn::cuda {

template <class Settings>
class PortableForward {
  using Tiles = PortableTiles<Settings, false>;
  using Real = typename Tiles::Real;
  static constexpr DType kType = Settings::kType;
  static constexpr int kThreads = Settings::kThreads, kKeys = Settings::kKeys;
  static constexpr int kWarpRows = Settings::kQueries / (kThreads / kWarpSize);
  static constexpr bool kDecoding = Settings::kDecoding, kVectors = Settings::kVectors;
  using Stored = StoredOf<kType>;
  using StoredBias = StoredOf<Settings::kBiasType>;
  using Scores = Fragment<Real, kWarpRows, kKeys>;
  using Output = Fragment<Real, kWarpRows, Settings::kVDim>;
  using Softmax = OnlineSoftmax<Settings, Scores::kRowSlots>;
  using Classes = QueryTileClasses<Settings::kSegments, Settings::kMaskKinds>;

  // What the block works on. Pointers lead to its first head, row 0 and column 0.
  struct Job {
    BatchIndex32 b;
    typename Classes::Memory classes;
    const Stored *q, *k, *v;
    const StoredBias* bias;
    const u32* key_words;
    MaskBits mask;
    PageTable pages;
    int head;
    int first_row, first_column;
    int q_len, kv_len;  // Without padding.
    int end_query;      // Of those that it stores, in a packed call.
    i64 split;
  };

  // The sums of a thread's rows.
  struct Sums {
    Output output;
    RowTotal<Real> totals[Output::kRowSlots];
  };

  struct Row {
    int head;  // Counted from the job's.
    int query;
  };

  // Of the warp's scores. Its rows may be located only if LocatesRows.
  template <bool LocatesRows>
  TRUEATTN_DEVICE auto place(Step step) const {
    const Job job = LocatesRows ? this->job() : Job{};
    const auto locate = [this, job](int n) {
      const Row row = row_at(job, n);
      return HeadAndQuery{job.head + row.head, row.query};
    };
    const auto mask_word = [this, job, locate, step](int n, int word) {
      return job.mask.get(p_, parameters_.arguments.summaries, locate(n).head, locate(n).query,
                          step.tile * (kKeys / 32) + word);
    };
    return fragment_place<!kDecoding>(
        tiles_.info(), warp_row(), step.tile * kKeys, [this] { return entry(this->job()); }, locate,
        mask_word);
  }

 public:
  TRUEATTN_DEVICE explicit PortableForward(const PortableForwardParameters& parameters)
      : parameters_(parameters),
        p_(parameters.arguments.problem),
        scales_(parameters.arguments.scales.get<Real>()) {}

  TRUEATTN_DEVICE void run() {
    const Job found = find_job();
    if (Settings::kPacked && row_at(found, 0).query >= found.end_query) return;
    TileWalk walk = begin(found);
    Sums sums;  // Of the chunks so far, or only set at the end.
    Output output;
    output.clear();
    Softmax softmax;
    if constexpr (Settings::kFoldsChunks) sums = sums_of(output, softmax);
    seek(walk);
    if (const Step first = walk.front(); first.exists()) {
      prefetch(first);
      if constexpr (Settings::kDimSlices == 1) copy_queries(0);
    }
    for (Step current = walk.pop(); current.exists(); current = walk.pop()) {
      seek(walk);
      finish_copies();
      copy_values(current.tile * kKeys);
      Scores scores = dot_products(current.tile * kKeys);
      if constexpr (!Settings::kRawScores) {
        Scores unused_slopes;
        tiles_.make_logits(scores, unused_slopes, 0, p_, scales_,
                           place<Settings::kNeedsPlace>(current));
      }

      finish_copies();
      if (const Step following = walk.front(); following.exists()) prefetch(following);
      hide<Settings>(scores, -infinity<Real>(), current.tile_class(), p_,
                     place<Settings::kMaskKinds>(current));
      softmax.advance(scores, scales_);
      // The branch also keeps the assembler from delaying the row sums, which would spill.
      if (softmax.has_decayed()) softmax.rescale(output);
      tiles_.template draw<Scores>(warp_row(), 0, p_, [&](int q, int k, bool kept) {
        scores.pair(q, k) = kept ? scores.pair(q, k) : 0;
      });
      add_mma(output, scores, columns_of(tiles_.v()));
      if constexpr (Settings::kFoldsChunks) {
        constexpr int kTiles = kChunkKeys / kKeys;
        const Step following = walk.front();
        if (!following.exists() || following.tile / kTiles != current.tile / kTiles)
          finish_chunk(output, softmax, sums);
      }
    }
    if constexpr (!Settings::kFoldsChunks) sums = sums_of(output, softmax);
    if (kDecoding && parameters_.splits.count > 1) {
      store_split(sums);
    } else {
      store_result(sums);
    }
  }

 private:
  TRUEATTN_DEVICE static int warp_row() { return ptx::warp_index() * kWarpRows; }
  TRUEATTN_DEVICE int heads() const { return kDecoding ? p_.group_size() : 1; }
  TRUEATTN_DEVICE Job job() const { return tiles_.template shared_value<Job>().load(); }
  TRUEATTN_DEVICE Entry entry(const Job& job) const { return p_.entry(job.b, Settings::kPacked); }
  TRUEATTN_DEVICE bool is_stored(const Job& job, Row row) const {
    return row.query < (Settings::kPacked ? job.end_query : p_.q_len);
  }

  TRUEATTN_DEVICE Row row_at(const Job& job, int row) const {
    if constexpr (!kDecoding) return {0, job.first_row + row};
    return {(job.first_row + row) % p_.group_size(), (job.first_row + row) / p_.group_size()};
  }
  TRUEATTN_DEVICE Row slot_row(const Job& job, int r) const {
    return row_at(job, warp_row() + Scores::row(r));
  }

  TRUEATTN_DEVICE Job find_job() const {
    const int slices = parameters_.v_slices;
    const int parts = slices * parameters_.row_tiles;
    const int part = ptx::block_index() % parts;
    const WorkItem item = parameters_.order.at(ptx::block_index() / parts);
    const TileGrid& grid = parameters_.query_tiles;
    // Under a causal mask the last queries have the most work, so they start first.
    const int slots = kDecoding && Settings::kPacked ? grid.slots : 1;
    const TilePlace at =
        grid.at(p_, item.entry / slots, kDecoding ? item.entry % slots : grid.slots - 1 - item.tile,
                Settings::kPacked);
    const int first_row =
        kDecoding ? at.tile * grid.tile_size * heads() + part / slices * Settings::kQueries
                  : at.tile * Settings::kQueries;
    const int head = item.unit * heads();
    const int first_column = part % slices * Settings::kVDim;
    const Entry b = p_.entry(at.b, Settings::kPacked);
    const EntryRanges ranges(p_, b);
    const KeySource keys(p_, b, head);
    const Classes classes(p_, parameters_.arguments.summaries, b, head, at.tile, heads());
    return {at.b,
            classes.memory(),
            element<Stored>(p_.q, b, 0, head),
            keys.row<Stored>(p_.k),
            keys.row<Stored>(p_.v),
            element<StoredBias>(p_.bias, b, head),
            element<u32>(p_.kv_dropout_words, b, head),
            MaskBits(p_, parameters_.arguments.summaries, b),
            Settings::kPaged ? PageTable(p_, b) : PageTable{},
            head,
            first_row,
            first_column,
            ranges.q_len,
            ranges.kv_len,
            lesser(b.queries.count, (at.tile + 1) * grid.tile_size),
            item.tile};
  }

  TRUEATTN_DEVICE Classes classes(const Job& job) const {
    return {parameters_.arguments.summaries, job.classes, heads()};
  }

  TRUEATTN_DEVICE TileWalk begin(const Job& job) const {
    if (ptx::thread_index() == 0) tiles_.template shared_value<Job>().store(job);
    if (ptx::thread_index() < Settings::kQueries) {
      const Row row = row_at(job, ptx::thread_index());
      tiles_.info().describe(p_, entry(job), job.head + row.head, row.query, ptx::thread_index());
    }
    const Classes visible = classes(job);
    ptx::sync_block();
    if constexpr (!kDecoding) return {visible.first_tile(), visible.end_tile()};
    const int tiles = parameters_.splits.keys / kKeys;
    const int first = static_cast<int>(job.split) * tiles;
    return {greater(visible.first_tile(), first), lesser(visible.end_tile(), first + tiles)};
  }

  TRUEATTN_DEVICE void seek(TileWalk& walk) const {
    walk.seek([&](int tile) { return classes(job()).of(tile).bits; });
  }

  TRUEATTN_DEVICE void copy_queries(int column) const {
    const Job job = this->job();
    if constexpr (kDecoding) {
      const auto row_address = [&](int n) {
        const Row row = row_at(job, n);
        const i64* stride = p_.q.stride;
        return row.query < job.q_len
                   ? job.q + row.query * stride[0] + row.head * stride[1] + column * stride[2]
                   : nullptr;
      };
      tiles_.q().template copy_rows<kThreads, kVectors>(row_address, p_.q.stride[2],
                                                        p_.dim - column);
    } else {
      tiles_.q().template copy<kThreads, kVectors>(
          head_matrix<kType>(p_.q, job.q, job.q_len, p_.dim).from(job.first_row, column));
    }
  }

  TRUEATTN_DEVICE void copy_keys(int first_key, int column) const {
    const Job job = this->job();
    if constexpr (Settings::kDimSlices > 1) copy_queries(column);
    copy_key_tile<Settings>(tiles_.k(), head_matrix<kType>(p_.k, job.k, job.kv_len, p_.dim),
                            first_key, column, p_, job.pages, p_.pages.k_stride);
  }

  TRUEATTN_DEVICE void copy_bias(int first_key) const {
    const Job job = this->job();
    const auto bias = bias_matrix<Settings::kBiasType>(p_, job.bias).from(0, first_key);
    if constexpr (kDecoding) {
      const auto row_address = [&](int n) {
        const Row row = row_at(job, n);
        return row.query < p_.q_len
                   ? bias.data + row.head * p_.bias.stride[0] + row.query * bias.row_stride
                   : nullptr;
      };
      tiles_.bias().template copy_rows<kThreads, false>(row_address, bias.column_stride,
                                                        bias.columns);
    } else {
      tiles_.bias().template copy<kThreads, kVectors>(bias.from(job.first_row, 0));
    }
  }

  // What a step needs first. The step before it does its softmax and second product meanwhile.
  TRUEATTN_DEVICE void prefetch(Step step) const {
    copy_keys(step.tile * kKeys, 0);
    if constexpr (Settings::kBias) copy_bias(step.tile * kKeys);
  }

  TRUEATTN_DEVICE void copy_values(int first_key) const {
    const Job job = this->job();
    copy_key_tile<Settings>(tiles_.v(), head_matrix<kType>(p_.v, job.v, job.kv_len, p_.v_dim),
                            first_key, job.first_column, p_, job.pages, p_.pages.v_stride);
    if constexpr (Settings::kDropout)
      tiles_.copy_key_words(p_, job.key_words, job.kv_len, first_key);
  }

  TRUEATTN_DEVICE Scores dot_products(int first_key) const {
    Scores scores;
    scores.clear();
#pragma unroll 1
    for (int slice = 0; slice < Settings::kDimSlices; ++slice) {
      if (slice > 0) {
        ptx::sync_block();
        copy_keys(first_key, slice * Settings::kDim);
        finish_copies();
      }
      add_mma(scores, rows_of(tiles_.q(), warp_row()), rows_of(tiles_.k()));
    }
    return scores;
  }

  TRUEATTN_DEVICE Sums sums_of(const Output& output, const Softmax& softmax) const {
    Sums sums{output, {}};
    repeat<Output::kRowSlots>([&](int r) { sums.totals[r] = softmax.total(r, scales_); });
    return sums;
  }

  // Adds a chunk to the sums, and returns to the empty state.
  TRUEATTN_DEVICE void finish_chunk(Output& output, Softmax& softmax, Sums& sums) const {
    repeat<Output::kRowSlots>([&](int r) {
      const ChunkMerge<Real> merge(sums.totals[r], softmax.total(r, scales_));
      repeat<Output::kColumnSlots>(
          [&](int c) { sums.output.at(r, c) = merge.add(sums.output.at(r, c), output.at(r, c)); });
    });
    output.clear();
    softmax = {};
  }

  TRUEATTN_DEVICE void store_split(const Sums& sums) const {
    const Job job = this->job();
    const KeySplits& splits = parameters_.splits;
    Real* addresses[Output::kRowSlots];
    repeat<Output::kRowSlots>([&](int r) {
      const RowTotal<Real> total = sums.totals[r];
      const Row row = slot_row(job, r);
      addresses[r] = nullptr;
      if (!is_stored(job, row)) return;
      const i64 place = splits.totals.offset(entry(job), row.query, job.head + row.head, job.split);
      if (job.first_column == 0 && Output::lane_column() == 0)
        ptx::store_global(static_cast<RowTotal<Real>*>(splits.totals.data) + place, total);
      if (total.sum == 0) return;
      addresses[r] = static_cast<Real*>(splits.outputs) + place * splits.pitch + job.first_column;
    });
    store_fragment<sum_type(kType), true>(
        sums.output, [&](int r) { return addresses[r]; }, p_.v_dim - job.first_column);
  }

  TRUEATTN_DEVICE void store_result(Sums& sums) const {
    const Job job = this->job();
    Output& output = sums.output;
    const Outputs& outputs = parameters_.arguments.outputs;
    // The lanes of a row take one slot each.
    static_assert(Output::kRowSlots <= 4);
    const int slot = ptx::lane_index() % 4;
    RowTotal<Real> mine{};
    repeat<Output::kRowSlots>([&](int r) {
      // With `r == slot` the compiler would index by the slot, and move the sums out of registers.
      const RowTotal<Real> total = sums.totals[r];
      if (r <= slot) mine = total;
    });
    const Row row = slot_row(job, slot);
    const FinishedRow<Real> finished(mine, sink_of<Real>(p_, job.b, job.head + row.head), scales_);
    if (slot < Output::kRowSlots && is_stored(job, row) && job.first_column == 0) {
      finished.store_statistics(outputs, entry(job), job.head + row.head, row.query);
    }
    repeat<Output::kRowSlots>([&](int r) {
      const FinishedRow<Real> theirs = finished.of_lane(ptx::lane_index() - slot + r);
      repeat<Output::kColumnSlots>(
          [&](int c) { output.at(r, c) = theirs.normalize(output.at(r, c)); });
    });
    store_rows(output, outputs.out, job);
    if (!outputs.out_residue.present) return;
    output.transform([](Real x, int) { return rounding_residue<kType>(x); });
    store_rows(output, outputs.out_residue, job);
  }

  TRUEATTN_DEVICE void store_rows(const Output& output, const Operand& to, const Job& job) const {
    const auto row_address = [&](int r) {
      const Row row = slot_row(job, r);
      return is_stored(job, row)
                 ? element<Stored>(to, entry(job), row.query, job.head + row.head, job.first_column)
                 : nullptr;
    };
    store_fragment<kType, kVectors>(output, row_address, p_.v_dim - job.first_column, to.stride[2]);
  }

  const PortableForwardParameters& parameters_;
  const Problem& p_;
  const Scales<Real>& scales_;
  Tiles tiles_;
};

template <class Settings>
TRUEATTN_DEVICE void portable_forward(const PortableForwardParameters& parameters) {
  PortableForward<Settings>(parameters).run();
}

}  // namespace trueattn::cuda
