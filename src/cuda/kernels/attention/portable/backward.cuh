// The portable backward kernel. A block owns a tile of keys and keeps its dK and dV in registers.
// It walks the visible query tiles of its heads, and adds to each one's dQ when its turn comes.
//
// The walk starts at the last queries, which every key tile sees under a causal mask: going the
// other way, a block would idle until its predecessor had caught up with its first tile.
#pragma once

#include "cuda/kernels/attention/d_q_accumulator.cuh"
#include "cuda/kernels/attention/ordered_sums.cuh"
#include "cuda/kernels/attention/portable/tiles.cuh"

namespace trueattn::cuda {

template <class Settings>
class PortableBackward {
  using Tiles = PortableTiles<Settings, true>;
  using Real = typename Tiles::Real;
  static constexpr DType kType = Settings::kType;
  static constexpr int kThreads = Settings::kThreads, kWarps = kThreads / kWarpSize;
  static constexpr int kQueries = Settings::kQueries, kKeys = Settings::kKeys;
  static constexpr int kSlices = Settings::kSlices;
  static constexpr bool kVectors = Settings::kVectors, kMakesDq = Settings::kMakesDq;
  using Stored = StoredOf<kType>;
  using StoredBias = StoredOf<Settings::kBiasType>;
  using ScoreGrid = WarpGrid<Real, kQueries, kKeys, kWarps>;
  using DqGrid = WarpGrid<Real, kQueries, Settings::kDim, kWarps>;
  using DkGrid = WarpGrid<Real, kKeys, Settings::kDim, kWarps>;
  using DvGrid = WarpGrid<Real, kKeys, Settings::kVDim, kWarps>;
  using Scores = typename ScoreGrid::Part;

  // What the block works on. Pointers lead to its first head, row 0 and column 0.
  struct Job {
    BatchIndex32 b;
    const Stored *q, *d_out;
    const StoredBias* bias;
    const char* info;
    Stored* d_scores;  // Leads to the block's first key, not to key 0.
    MaskBits mask;
    PageTable pages;
    i64 flat_head;
    int head, key_tile;
    int q_len, kv_len;  // Without padding.
    int slice;
    int query_tiles, end_tile;  // Those that may see its keys.
  };

  // A step's extra holds its head, counted from the job's, and the value of dQ's semaphore that
  // lets it add: one more than the key tile that adds before it.
  static constexpr int kHeadBits = 2;
  static_assert(kMaxHeadsPerBlock <= 1 << kHeadBits);
  TRUEATTN_DEVICE static int head_of(Step step) { return step.extra() % (1U << kHeadBits); }
  TRUEATTN_DEVICE static int turn_of(Step step) { return step.extra() >> kHeadBits; }

 public:
  TRUEATTN_DEVICE explicit PortableBackward(const PortableBackwardParameters& parameters)
      : parameters_(parameters),
        a_(parameters.arguments),
        p_(parameters.arguments.problem),
        scales_(parameters.arguments.scales.get<Real>()) {}

  TRUEATTN_DEVICE void run() {
    if (ptx::thread_index() == 0)
      tiles_.template shared_value<Job>().store(find_job(draw_ticket(a_.tickets)));
    ptx::sync_block();
    if constexpr (kSlices == 1) copy_keys(0);
    d_k_.clear();
    d_v_.clear();
    TileWalk walk(0, job().query_tiles * parameters_.heads_per_block);
    seek(walk);
    if constexpr (kSlices == 1) prefetch_front(tiles_, walk);
    Step previous{0, 0};
    for (Step step = located(walk.pop()); step.exists(); step = located(walk.pop())) {
      finish_copies();
      semaphore_release(previous);
      seek(walk);
      if constexpr (Settings::kStages == 2) prefetch_front({1 - tiles_.stage}, walk);
      // The semaphore is nearly always ready already, and other warps cover this early read of it.
      const bool waits = must_wait(step) && ptx::load_acquire(semaphore(step)) != turn_of(step);
      differentiate_scores(step);
      if (waits) semaphore_wait(semaphore(step), turn_of(step));
      if constexpr (kSlices == 1) {
        ptx::sync_block();
      } else {
        finish_copies();
      }
      add_gradients(step, walk);
      if constexpr (Settings::kStages == 2) tiles_.stage = 1 - tiles_.stage;
      previous = step;
    }
    finish_copies();
    semaphore_release(previous);
    store_key_gradients();
  }

 private:
  TRUEATTN_DEVICE Job job() const { return tiles_.template shared_value<Job>().load(); }
  TRUEATTN_DEVICE Entry entry(const Job& job) const { return p_.entry(job.b, Settings::kPacked); }

  TRUEATTN_DEVICE Job find_job(int ticket) const {
    const WorkItem item = a_.order.at(ticket / kSlices);
    const TilePlace in_slab = a_.key_tiles.at(p_, item.entry, item.tile, Settings::kPacked);
    const BatchIndex32 index = a_.slab.in_problem(in_slab.b);
    const Entry b = p_.entry(index, Settings::kPacked);
    const int key_tile = a_.slab.first_key / kKeys + in_slab.tile;
    const KeyRange near =
        query_tiles_near<Settings::kSegments>(p_, a_.summaries, b, {kQueries, kKeys}, key_tile);
    const int head_in_slab = item.unit * parameters_.heads_per_block;
    const int head = a_.slab.first_head + head_in_slab;
    const EntryRanges ranges(p_, b);
    return {index,
            element<Stored>(p_.q, b, 0, head),
            element<Stored>(a_.gradients.d_out, b, 0, head),
            element<StoredBias>(p_.bias, b, head),
            element<char>(a_.query_info, b, head, first_query_slot(b, kQueries)),
            element<Stored>(a_.d_scores, in_slab.b, head_in_slab) + in_slab.tile * kKeys,
            MaskBits(p_, a_.summaries, b),
            Settings::kPaged ? PageTable(p_, b) : PageTable{},
            flat_head_of(p_, b, head),
            head,
            key_tile,
            ranges.q_len,
            ranges.kv_len,
            ticket % kSlices,
            near.end - near.begin,
            near.end};
  }

  TRUEATTN_DEVICE void seek(TileWalk& walk) const {
    walk.seek([&](int n) -> u32 {
      const Job job = this->job();
      const int head = n / job.query_tiles;
      const int tile = job.end_tile - 1 - n % job.query_tiles;
      const QueryTileClasses<Settings::kSegments, Settings::kMaskKinds, true> classes(
          p_, a_.summaries, entry(job), job.head + head, tile);
      const TileClass tile_class = classes.of(job.key_tile);
      if (tile_class.hidden()) return 0;
      const u32 turn = kMakesDq ? classes.visible_before(job.key_tile) + 1 : 0;
      return (turn << kHeadBits | head) << TileClass::kBits | tile_class.bits;
    });
  }

  // The walk counts through all heads' tiles; this gives the step its tile of queries.
  TRUEATTN_DEVICE Step located(Step step) const {
    const Job job = this->job();
    return {head_of(step) * job.query_tiles + job.end_tile - 1 - step.tile, step.detail};
  }

  TRUEATTN_DEVICE void prefetch_front(Tiles to, const TileWalk& walk) const {
    if (const Step step = walk.front(); step.exists()) prefetch(to, located(step));
  }

  TRUEATTN_DEVICE void copy_keys(int slice) const {
    const Job job = this->job();
    const KeySource keys(p_, entry(job), job.head);
    const int first_key = job.key_tile * kKeys;
    copy_key_tile<Settings>(tiles_.k(),
                            head_matrix<kType>(p_.k, keys.row<Stored>(p_.k), job.kv_len, p_.dim),
                            first_key, slice * Settings::kDim, p_, job.pages, p_.pages.k_stride);
    copy_key_tile<Settings>(tiles_.v(),
                            head_matrix<kType>(p_.v, keys.row<Stored>(p_.v), job.kv_len, p_.v_dim),
                            first_key, slice * Settings::kVDim, p_, job.pages, p_.pages.v_stride);
  }

  TRUEATTN_DEVICE void copy_queries(Tiles to, Step step, int slice) const {
    const Job job = this->job();
    const Operand& d_out = a_.gradients.d_out;
    to.q().template copy<kThreads, kVectors>(
        head_matrix<kType>(p_.q, job.q + head_of(step) * p_.q.stride[1], job.q_len, p_.dim)
            .from(step.tile * kQueries, slice * Settings::kDim));
    to.d_out().template copy<kThreads, kVectors>(
        head_matrix<kType>(d_out, job.d_out + head_of(step) * d_out.stride[1], job.q_len, p_.v_dim)
            .from(step.tile * kQueries, slice * Settings::kVDim));
  }

  // All that a step reads, but for the keys and values.
  TRUEATTN_DEVICE void prefetch(Tiles to, Step step) const {
    copy_queries(to, step, 0);
    const Job job = this->job();
    constexpr int kInfoBytes = Tiles::Info::layout().bytes;
    const char* info =
        job.info + head_of(step) * a_.query_info.stride[0] + i64{step.tile} * kInfoBytes;
    repeat<ceil_div(kInfoBytes, kThreads * kPieceBytes)>([&](int pass) {
      const int byte = (pass * kThreads + ptx::thread_index()) * kPieceBytes;
      if (byte < kInfoBytes) ptx::copy_async<kPieceBytes>(to.info().address + byte, info + byte);
    });
    if constexpr (Settings::kBias) {
      to.bias().template copy<kThreads, kVectors>(
          bias_matrix<Settings::kBiasType>(p_, job.bias + head_of(step) * p_.bias.stride[0])
              .from(step.tile * kQueries, job.key_tile * kKeys));
    }
    if constexpr (Settings::kDropout) {
      to.copy_key_words(p_, element<u32>(p_.kv_dropout_words, entry(job), job.head + head_of(step)),
                        job.kv_len, job.key_tile * kKeys);
    }
  }

  TRUEATTN_DEVICE int* semaphore(Step step) const {
    const Job job = this->job();
    return parameters_.d_q_accumulator.semaphore(job.flat_head + head_of(step), entry(job),
                                                 step.tile, slice(job));
  }

  TRUEATTN_DEVICE static int slice(const Job& job) { return kSlices == 1 ? 0 : job.slice; }

  TRUEATTN_DEVICE static bool must_wait(Step step) {
    return kMakesDq && ptx::thread_index() == 0 && turn_of(step) != 0;
  }

  // Lets the next key tile add to the step's dQ, after a barrier that follows the stores. Releasing
  // stalls a warp as waiting does, so warp 1 releases while warp 0 waits.
  TRUEATTN_DEVICE void semaphore_release(Step step) const {
    if (kMakesDq && ptx::thread_index() == kWarpSize && step.exists()) {
      ptx::store_release(semaphore(step), job().key_tile + 1);
    }
  }

  TRUEATTN_DEVICE void add_dot_products(Scores& scores) const {
    add_mma(scores, rows_of(tiles_.q(), ScoreGrid::first_row()),
            rows_of(tiles_.k(), ScoreGrid::first_column()));
  }

  TRUEATTN_DEVICE void add_weight_gradients(Scores& d_weights) const {
    add_mma(d_weights, rows_of(tiles_.d_out(), ScoreGrid::first_row()),
            rows_of(tiles_.v(), ScoreGrid::first_column()));
  }

  // Goes through the slices in the forward pass's order, then starts to copy the block's own.
  TRUEATTN_DEVICE void add_all_slices(Scores& scores, Scores& d_weights, Step step) const {
    copy_keys(0);
    prefetch(tiles_, step);
#pragma unroll 1
    for (int done = 1; done <= kSlices; ++done) {
      finish_copies();
      add_dot_products(scores);
      add_weight_gradients(d_weights);
      const int wanted = done < kSlices ? done : job().slice;
      if (wanted == done - 1) break;
      ptx::sync_block();
      copy_keys(wanted);
      copy_queries(tiles_, step, wanted);
    }
  }

  TRUEATTN_DEVICE void make_weights(Scores& scores, Scores& slopes, Step step) const {
    const Job job = this->job();
    const int row = ScoreGrid::first_row();
    const int first_key = job.key_tile * kKeys + ScoreGrid::first_column();
    const int head = job.head + head_of(step);
    const auto info = tiles_.info();
    const auto place = fragment_place<true>(
        info, row, first_key, [&] { return entry(this->job()); },
        [&](int n) {
          return HeadAndQuery{head, step.tile * kQueries + n};
        },
        [&](int n, int word) {
          return job.mask.get(p_, a_.summaries, head, step.tile * kQueries + n,
                              first_key / 32 + word);
        });
    tiles_.make_logits(scores, slopes, ScoreGrid::first_column(), p_, scales_, place,
                       slice(job) == 0 ? &a_ : nullptr);
    hide<Settings>(scores, -infinity<Real>(), step.tile_class(), p_, place);
    repeat<Scores::kQuerySlots>([&](int q) {
      const Real shift = info.shift(row + Scores::query(q));
      const Real log2_sum = info.log2_sum(row + Scores::query(q));
      repeat<Scores::kKeySlots>(
          [&](int k) { scores.pair(q, k) = weight_of(scores.pair(q, k), shift, log2_sum); });
    });
  }

  // Leaves the step's kept weights and its dS in shared memory.
  TRUEATTN_DEVICE void differentiate_scores(Step step) const {
    const int row = ScoreGrid::first_row();
    const int column = ScoreGrid::first_column();
    Scores weights, gradients, slopes;
    weights.clear();
    gradients.clear();
    if constexpr (kSlices == 1) {
      add_dot_products(weights);
      make_weights(weights, slopes, step);
      add_weight_gradients(gradients);
    } else {
      add_all_slices(weights, gradients, step);
      make_weights(weights, slopes, step);
    }
    Real row_terms[Scores::kQuerySlots];
    repeat<Scores::kQuerySlots>(
        [&](int q) { row_terms[q] = tiles_.info().row_term(row + Scores::query(q)); });
    tiles_.template draw<Scores>(row, column, p_, [&](int q, int k, bool kept) {
      Real& weight = weights.pair(q, k);
      Real& gradient = gradients.pair(q, k);
      gradient = logit_gradient<Real>(weight, kept ? gradient : 0, row_terms[q], scales_);
      weight = kept ? weight : 0;
    });
    tiles_.weights().store(weights, row, column);
    if constexpr (Settings::kStoresScores) store_d_scores(gradients, step);
    if constexpr (Settings::kHasSlope) apply_slopes<Settings>(gradients, slopes);
    tiles_.d_logits().store(gradients, row, column);
  }

  TRUEATTN_DEVICE void store_d_scores(const Scores& d_scores, Step step) const {
    const Job job = this->job();
    if (slice(job) != 0) return;
    const int first_query = step.tile * kQueries + ScoreGrid::first_row();
    Stored* const corner =
        job.d_scores + head_of(step) * a_.d_scores.stride[0] + ScoreGrid::first_column();
    const auto row_address = [&](int r) {
      const int query = first_query + Scores::row(r);
      return query < p_.q_len ? corner + query * a_.d_scores.stride[1] : nullptr;
    };
    store_fragment<kType, true>(d_scores, row_address,
                                p_.kv_len - job.key_tile * kKeys - ScoreGrid::first_column());
  }

  TRUEATTN_DEVICE DqAccumulatorPart<typename DqGrid::Part> d_q_accumulator(Step step) const {
    const Job job = this->job();
    const int first_query = step.tile * kQueries + DqGrid::first_row();
    return {parameters_.d_q_accumulator.strip<Real>(job.flat_head + head_of(step), entry(job),
                                                    first_query, slice(job)),
            Settings::kDim, DqGrid::first_column(), entry(job).queries.count - first_query};
  }

  // dV's product covers the load of dQ's earlier sum. With two stages dK's covers its store; with
  // one, dQ's own covers the next step's copies.
  TRUEATTN_DEVICE void add_gradients(Step step, const TileWalk& walk) {
    typename DqGrid::Part d_q;
    if constexpr (kMakesDq) d_q = d_q_accumulator(step).load_if(turn_of(step) != 0);
    add_mma(d_v_, columns_of(tiles_.weights(), DvGrid::first_row()),
            columns_of(tiles_.d_out(), DvGrid::first_column()));
    if constexpr (Settings::kStages == 1) add_d_k();
    if constexpr (Settings::kStages == 1 && kSlices == 1) {
      ptx::sync_block();
      prefetch_front(tiles_, walk);
    }
    if constexpr (kMakesDq) {
      add_mma(d_q, rows_of(tiles_.d_logits(), DqGrid::first_row()),
              columns_of(tiles_.k(), DqGrid::first_column()));
      d_q_accumulator(step).store(d_q);
    }
    if constexpr (Settings::kStages == 2) add_d_k();
  }

  TRUEATTN_DEVICE void add_d_k() {
    add_mma(d_k_, columns_of(tiles_.d_logits(), DkGrid::first_row()),
            columns_of(tiles_.q(), DkGrid::first_column()));
  }

  TRUEATTN_DEVICE void store_key_gradients() {
    const Job job = this->job();
    const auto place = [&](int row, int column, int columns) -> KeyGradientPlace {
      return {entry(job), job.head, parameters_.heads_per_block, job.key_tile * kKeys + row,
              column,     columns};
    };
    store_key_gradient<kType, kVectors>(
        d_k_, scales_.scale, a_.gradients.d_k, a_.d_k_sums, a_,
        place(DkGrid::first_row(), slice(job) * Settings::kDim + DkGrid::first_column(), p_.dim));
    store_key_gradient<kType, kVectors>(
        d_v_, scales_.keep_scale, a_.gradients.d_v, a_.d_v_sums, a_,
        place(DvGrid::first_row(), slice(job) * Settings::kVDim + DvGrid::first_column(),
              p_.v_dim));
  }

  const PortableBackwardParameters& parameters_;
  const BackwardArguments& a_;
  const Problem& p_;
  const Scales<Real>& scales_;
  Tiles tiles_;
  typename DkGrid::Part d_k_;
  typename DvGrid::Part d_v_;
};

template <class Settings>
TRUEATTN_DEVICE void portable_backward(const PortableBackwardParameters& parameters) {
  PortableBackward<Settings>(parameters).run();
}

}  // namespace trueattn::cuda
