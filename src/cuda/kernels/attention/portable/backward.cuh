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
  static constexpr bool kVectors = Settings::kVectors, kMakesDQ = Settings::kMakesDQ;
  using Stored = StoredOf<kType>;
  using StoredBias = StoredOf<Settings::kBiasType>;
  using ScoreGrid = WarpGrid<Real, kQueries, kKeys, kWarps>;
  using DQGrid = WarpGrid<Real, kQueries, Settings::kDim, kWarps>;
  using DKGrid = WarpGrid<Real, kKeys, Settings::kDim, kWarps>;
  using DVGrid = WarpGrid<Real, kKeys, Settings::kVDim, kWarps>;
  using Scores = typename ScoreGrid::Part;

  // What the block works on. Pointers lead to its first head, row 0 and column 0.
  struct Job {
    Entry b;
    const Stored *q, *d_out;
    const StoredBias* bias;
    const char* facts;
    Stored* d_scores;  // But this one to the block's first key.
    MaskWords mask;
    i64 flat_head;
    int head, key_tile;
    int q_len, kv_len;  // Without padding.
    int slice, query_tiles;
  };

  // A step's extra holds its head, counted from the job's, and the value of dQ's counter that lets
  // it add: one more than the key tile that adds before it.
  static constexpr int kHeadBits = 2;
  static_assert(kMaxHeadsPerBlock <= 1 << kHeadBits);
  TRUEATTN_DEVICE static int head_of(Step step) { return step.extra() % (1U << kHeadBits); }
  TRUEATTN_DEVICE static int turn_of(Step step) { return step.extra() >> kHeadBits; }

 public:
  TRUEATTN_DEVICE explicit PortableBackward(const PortableBackwardParameters& parameters)
      : parameters_(parameters),
        a_(parameters.arguments),
        p_(parameters.arguments.problem),
        factors_(parameters.arguments.factors.get<Real>()) {}

  TRUEATTN_DEVICE void run() {
    if (ptx::thread_index() == 0)
      tiles_.template parked<Job>().store(find_job(draw_ticket(a_.tickets)));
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
      pass_turn(previous);
      seek(walk);
      if constexpr (Settings::kStages == 2) prefetch_front({1 - tiles_.stage}, walk);
      // An early look, whose round trip the other warps cover, nearly always settles it.
      const bool waits = must_wait(step) && ptx::load_acquire(counter(step)) != turn_of(step);
      differentiate_scores(step);
      if (waits) wait_for_turn(counter(step), turn_of(step));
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
    pass_turn(previous);
    store_key_gradients();
  }

 private:
  TRUEATTN_DEVICE Job job() const { return tiles_.template parked<Job>().load(); }

  TRUEATTN_DEVICE Job find_job(int ticket) const {
    const WorkItem item = a_.order.at(ticket / kSlices);
    const Entry in_chunk = Entry::of(a_.chunk.batch, item.entry);
    const Entry b = a_.chunk.in_problem(in_chunk);
    const int head_in_chunk = item.unit * parameters_.heads_per_block;
    const int head = a_.chunk.first_head + head_in_chunk;
    const EntryRanges ranges(p_, b);
    return {b,
            element<Stored>(p_.q, b, 0, head),
            element<Stored>(a_.gradients.d_out, b, 0, head),
            element<StoredBias>(p_.bias, b, head),
            element<char>(a_.query_facts, b, head),
            element<Stored>(a_.d_scores, in_chunk, head_in_chunk) + item.tile * kKeys,
            MaskWords(p_, a_.summaries, b),
            flat_head_of(p_, b, head),
            head,
            a_.chunk.first_key / kKeys + item.tile,
            ranges.q_len,
            ranges.kv_len,
            ticket % kSlices,
            (ranges.q_len + kQueries - 1) / kQueries};
  }

  TRUEATTN_DEVICE void seek(TileWalk& walk) const {
    walk.seek([&](int n) -> u32 {
      const Job job = this->job();
      const int head = n / job.query_tiles;
      const int tile = job.query_tiles - 1 - n % job.query_tiles;
      const QueryTileClasses<Settings::kSegments, Settings::kMask, true> classes(
          p_, a_.summaries, job.b, job.head + head, tile);
      const TileClass tile_class = classes.of(job.key_tile);
      if (tile_class.hidden()) return 0;
      const u32 turn = kMakesDQ ? classes.visible_before(job.key_tile) + 1 : 0;
      return (turn << kHeadBits | head) << TileClass::kBits | tile_class.bits;
    });
  }

  // The walk counts through all heads' tiles; this gives the step its tile of queries.
  TRUEATTN_DEVICE Step located(Step step) const {
    return {(head_of(step) + 1) * job().query_tiles - 1 - step.tile, step.detail};
  }

  TRUEATTN_DEVICE void prefetch_front(Tiles to, const TileWalk& walk) const {
    if (const Step step = walk.front(); step.exists()) prefetch(to, located(step));
  }

  TRUEATTN_DEVICE void copy_keys(int slice) const {
    const Job job = this->job();
    const int kv_head = job.head / p_.group_size();
    tiles_.k().template copy<kThreads, kVectors>(
        head_matrix<kType>(p_.k, element<Stored>(p_.k, job.b, 0, kv_head), job.kv_len, p_.dim)
            .from(job.key_tile * kKeys, slice * Settings::kDim));
    tiles_.v().template copy<kThreads, kVectors>(
        head_matrix<kType>(p_.v, element<Stored>(p_.v, job.b, 0, kv_head), job.kv_len, p_.v_dim)
            .from(job.key_tile * kKeys, slice * Settings::kVDim));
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
    constexpr int kFactsBytes = Tiles::Facts::layout().bytes;
    const char* facts =
        job.facts + head_of(step) * a_.query_facts.stride[0] + i64{step.tile} * kFactsBytes;
    repeat<ceil_div(kFactsBytes, kThreads * kPieceBytes)>([&](int pass) {
      const int byte = (pass * kThreads + ptx::thread_index()) * kPieceBytes;
      if (byte < kFactsBytes) ptx::copy_async<kPieceBytes>(to.facts().address + byte, facts + byte);
    });
    if constexpr (Settings::kBias) {
      to.bias().template copy<kThreads, kVectors>(
          bias_matrix<Settings::kBiasType>(p_, job.bias + head_of(step) * p_.bias.stride[0])
              .from(step.tile * kQueries, job.key_tile * kKeys));
    }
    if constexpr (Settings::kDropout) {
      to.copy_key_words(p_, element<u32>(p_.kv_words, job.b, job.head + head_of(step)),
                        job.key_tile * kKeys);
    }
  }

  TRUEATTN_DEVICE int* counter(Step step) const {
    const Job job = this->job();
    return parameters_.d_q_sums.counter(job.flat_head + head_of(step), step.tile, slice(job));
  }

  TRUEATTN_DEVICE static int slice(const Job& job) { return kSlices == 1 ? 0 : job.slice; }

  TRUEATTN_DEVICE static bool must_wait(Step step) {
    return kMakesDQ && ptx::thread_index() == 0 && turn_of(step) != 0;
  }

  // After a barrier that follows the step's stores. Not by the warp that waits: both stall.
  TRUEATTN_DEVICE void pass_turn(Step step) const {
    if (kMakesDQ && ptx::thread_index() == kWarpSize && step.exists()) {
      ptx::store_release(counter(step), job().key_tile + 1);
    }
  }

  TRUEATTN_DEVICE void add_dot_products(Scores& scores) const {
    add_product(scores, rows_of(tiles_.q(), ScoreGrid::first_row()),
                rows_of(tiles_.k(), ScoreGrid::first_column()));
  }

  TRUEATTN_DEVICE void add_weight_gradients(Scores& d_weights) const {
    add_product(d_weights, rows_of(tiles_.d_out(), ScoreGrid::first_row()),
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

  TRUEATTN_DEVICE void make_weights(Scores& scores, Scores& cap_slopes, Step step) const {
    const Job job = this->job();
    const int row = ScoreGrid::first_row();
    const int first_key = job.key_tile * kKeys + ScoreGrid::first_column();
    const int head = job.head + head_of(step);
    const auto facts = tiles_.facts();
    tiles_.make_logits(scores, row, ScoreGrid::first_column(), factors_,
                       [&](int q, int k, Real slope) { cap_slopes.pair(q, k) = slope; });
    if constexpr (Settings::kAlibi) {
      const Real slope = p_.alibi_slopes.real<Real>(job.b, head);
      add_alibi(
          scores, first_key, [&](int) { return slope; },
          [&](int q) { return facts.position(row + Scores::query(q)); });
    }
    const auto mask_word = [&](int q, int word) {
      return job.mask.get(p_, a_.summaries, head, step.tile * kQueries + row + Scores::query(q),
                          word);
    };
    tiles_.hide(
        scores, row, first_key, step.tile_class(), p_, [&] { return this->job().b; }, mask_word);
    repeat<Scores::kQuerySlots>([&](int q) {
      const Real shift = facts.shift(row + Scores::query(q));
      const Real log2_sum = facts.log2_sum(row + Scores::query(q));
      repeat<Scores::kKeySlots>(
          [&](int k) { scores.pair(q, k) = weight_of(scores.pair(q, k), shift, log2_sum); });
    });
  }

  // Leaves the step's kept weights and its dS in shared memory.
  TRUEATTN_DEVICE void differentiate_scores(Step step) const {
    const int row = ScoreGrid::first_row();
    const int column = ScoreGrid::first_column();
    Scores weights, gradients, cap_slopes;
    weights.clear();
    gradients.clear();
    if constexpr (kSlices == 1) {
      add_dot_products(weights);
      make_weights(weights, cap_slopes, step);
      add_weight_gradients(gradients);
    } else {
      add_all_slices(weights, gradients, step);
      make_weights(weights, cap_slopes, step);
    }
    Real row_terms[Scores::kQuerySlots];
    repeat<Scores::kQuerySlots>(
        [&](int q) { row_terms[q] = tiles_.facts().row_term(row + Scores::query(q)); });
    tiles_.template draw<Scores>(row, column, p_, [&](int q, int k, bool kept) {
      Real& weight = weights.pair(q, k);
      Real& gradient = gradients.pair(q, k);
      gradient = logit_gradient<Real>(weight, kept ? gradient : 0, row_terms[q], factors_);
      weight = kept ? weight : 0;
    });
    tiles_.weights().store(weights, row, column);
    if constexpr (Settings::kStoresScores) store_d_scores(gradients, step);
    if constexpr (Settings::kSoftcap) {
      Scores::for_pairs([&](int q, int k) { gradients.pair(q, k) *= cap_slopes.pair(q, k); });
    }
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

  TRUEATTN_DEVICE QuerySumsPart<typename DQGrid::Part> d_q_sums(Step step) const {
    const Job job = this->job();
    const int first_query = step.tile * kQueries + DQGrid::first_row();
    return {
        parameters_.d_q_sums.strip<Real>(job.flat_head + head_of(step), first_query, slice(job)),
        Settings::kDim, DQGrid::first_column(), p_.q_len - first_query};
  }

  // dV's product covers the load of dQ's earlier sum. With two stages dK's covers its store; with
  // one, dQ's own covers the next step's copies.
  TRUEATTN_DEVICE void add_gradients(Step step, const TileWalk& walk) {
    typename DQGrid::Part d_q;
    if constexpr (kMakesDQ) d_q = d_q_sums(step).load_if(turn_of(step) != 0);
    add_product(d_v_, columns_of(tiles_.weights(), DVGrid::first_row()),
                columns_of(tiles_.d_out(), DVGrid::first_column()));
    if constexpr (Settings::kStages == 1) add_d_k();
    if constexpr (Settings::kStages == 1 && kSlices == 1) {
      ptx::sync_block();
      prefetch_front(tiles_, walk);
    }
    if constexpr (kMakesDQ) {
      add_product(d_q, rows_of(tiles_.d_logits(), DQGrid::first_row()),
                  columns_of(tiles_.k(), DQGrid::first_column()));
      d_q_sums(step).store(d_q);
    }
    if constexpr (Settings::kStages == 2) add_d_k();
  }

  TRUEATTN_DEVICE void add_d_k() {
    add_product(d_k_, columns_of(tiles_.d_logits(), DKGrid::first_row()),
                columns_of(tiles_.q(), DKGrid::first_column()));
  }

  TRUEATTN_DEVICE void store_key_gradients() {
    const Job job = this->job();
    const auto place = [&](int row, int column, int columns) -> KeyGradientPlace {
      return {job.b,  job.head, parameters_.heads_per_block, job.key_tile * kKeys + row,
              column, columns};
    };
    store_key_gradient<kType, kVectors>(
        d_k_, factors_.scale, a_.gradients.d_k, a_.d_k_sums, a_,
        place(DKGrid::first_row(), slice(job) * Settings::kDim + DKGrid::first_column(), p_.dim));
    store_key_gradient<kType, kVectors>(
        d_v_, factors_.keep_scale, a_.gradients.d_v, a_.d_v_sums, a_,
        place(DVGrid::first_row(), slice(job) * Settings::kVDim + DVGrid::first_column(),
              p_.v_dim));
  }

  const PortableBackwardParameters& parameters_;
  const BackwardArguments& a_;
  const Problem& p_;
  const Factors<Real>& factors_;
  Tiles tiles_;
  typename DKGrid::Part d_k_;
  typename DVGrid::Part d_v_;
};

template <class Settings>
TRUEATTN_DEVICE void portable_backward(const PortableBackwardParameters& parameters) {
  PortableBackward<Settings>(parameters).run();
}

}  // namespace trueattn::cuda
