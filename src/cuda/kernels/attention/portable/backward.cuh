// The portable backward kernel. A block owns a tile of keys and keeps its dK and dV in registers.
// It walks the visible query tiles of its heads, and adds to each one's dQ when its turn comes.
//
// The walk starts at the last queries, which every key tile sees under a causal mask: going the
// other way, a block would idle until its predecessor had caught up with its first tile.
//
// The pass's tangent has a second set of tiles, whose inputs are the tangents. Each set's weights
// and d_logits are what multiplies its inputs: tangents in the first set, plain ones in the second.
#pragma once

#include "cuda/kernels/attention/d_q_accumulator.cuh"
#include "cuda/kernels/attention/ordered_sums.cuh"
#include "cuda/kernels/attention/portable/tangents.cuh"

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
  static constexpr bool kTangent = Settings::kDirections > 0;
  static_assert(!kTangent || Settings::kStages == 1);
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
    i64 first_score;  // In the stored dS, at the block's first key.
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
  TRUEATTN_DEVICE explicit PortableBackward(const PortableBackwardParameters& parameters,
                                            const BackwardTangentArguments* tangents = nullptr)
      : parameters_(parameters),
        tangents_(tangents),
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
      if constexpr (kTangent) {
        differentiate_scores_twice(step);
      } else {
        differentiate_scores(step);
      }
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
  TRUEATTN_DEVICE const Tangents& direction() const { return tangents_->direction; }
  TRUEATTN_DEVICE static Tiles moved() { return Tiles::of_direction(0); }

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
            a_.d_scores.offset(in_slab.b, head_in_slab) + in_slab.tile * kKeys,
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
    if constexpr (kTangent) {
      copy_keys_of<Settings>(moved().k(), direction().t_k, p_, entry(job), job.head, job.kv_len,
                             p_.dim, first_key, slice);
      copy_keys_of<Settings>(moved().v(), direction().t_v, p_, entry(job), job.head, job.kv_len,
                             p_.v_dim, first_key, slice);
    }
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
    if constexpr (kTangent) {
      const int head = job.head + head_of(step);
      copy_rows_of<Settings>(moved().q(), direction().t_q, entry(job), head, job.q_len, p_.dim,
                             step.tile * kQueries, slice);
      copy_rows_of<Settings>(moved().d_out(), direction().t_d_out, entry(job), head, job.q_len,
                             p_.v_dim, step.tile * kQueries, slice);
    }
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

  TRUEATTN_DEVICE static void add_dot_products(Scores& scores, Tiles of_queries, Tiles of_keys) {
    add_mma(scores, rows_of(of_queries.q(), ScoreGrid::first_row()),
            rows_of(of_keys.k(), ScoreGrid::first_column()));
  }

  TRUEATTN_DEVICE static void add_weight_gradients(Scores& d_weights, Tiles of_queries,
                                                   Tiles of_keys) {
    add_mma(d_weights, rows_of(of_queries.d_out(), ScoreGrid::first_row()),
            rows_of(of_keys.v(), ScoreGrid::first_column()));
  }

  // Calls multiply() on the slices in the forward pass's order, then starts to copy the block's
  // own.
  template <class Multiply>
  TRUEATTN_DEVICE void for_each_slice(Step step, Multiply multiply) const {
    if constexpr (kSlices == 1) return multiply();
    copy_keys(0);
    prefetch(tiles_, step);
#pragma unroll 1
    for (int done = 1; done <= kSlices; ++done) {
      finish_copies();
      multiply();
      const int wanted = done < kSlices ? done : job().slice;
      if (wanted == done - 1) break;
      ptx::sync_block();
      copy_keys(wanted);
      copy_queries(tiles_, step, wanted);
    }
  }

  // Calls visit(FragmentPlace, its `keeper`) for the warp's scores.
  template <class Visit>
  TRUEATTN_DEVICE void with_place(Step step, Visit visit) const {
    const Job job = this->job();
    const int first_key = job.key_tile * kKeys + ScoreGrid::first_column();
    const int head = job.head + head_of(step);
    visit(fragment_place<true>(
              tiles_.info(), ScoreGrid::first_row(), first_key, [&] { return entry(this->job()); },
              [&](int n) {
                return HeadAndQuery{head, step.tile * kQueries + n};
              },
              [&](int n, int word) {
                return job.mask.get(p_, a_.summaries, head, step.tile * kQueries + n,
                                    first_key / 32 + word);
              }),
          slice(job) == 0 ? &a_ : nullptr);
  }

  // `by_alibi` gets the logits' derivatives by ALiBi's slope, if that is trained.
  TRUEATTN_DEVICE void make_weights(Scores& scores, Scores& slopes, Scores& by_alibi,
                                    Step step) const {
    with_place(step, [&](const auto& place, const BackwardArguments* keeper) {
      tiles_.make_logits(scores, slopes, ScoreGrid::first_column(), p_, scales_, place, keeper,
                         [&](int q, int k, const PairScore<Real>& pair) {
                           if constexpr (Settings::kTrainsAlibi)
                             by_alibi.pair(q, k) = -pair.distance * function_slope<Settings>(pair);
                         });
      hide<Settings>(scores, -infinity<Real>(), step.tile_class(), p_, place);
    });
    const int row = ScoreGrid::first_row();
    const auto info = tiles_.info();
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
    Scores weights, gradients, slopes, by_alibi;
    weights.clear();
    gradients.clear();
    if constexpr (kSlices == 1) {
      add_dot_products(weights, tiles_, tiles_);
      make_weights(weights, slopes, by_alibi, step);
      add_weight_gradients(gradients, tiles_, tiles_);
    } else {
      for_each_slice(step, [&] {
        add_dot_products(weights, tiles_, tiles_);
        add_weight_gradients(gradients, tiles_, tiles_);
      });
      make_weights(weights, slopes, by_alibi, step);
    }
    Real row_terms[Scores::kQuerySlots];
    repeat<Scores::kQuerySlots>(
        [&](int q) { row_terms[q] = tiles_.info().row_term(row + Scores::query(q)); });
    Real d_alibi = 0;
    tiles_.template draw<Scores>(row, column, p_, [&](int q, int k, bool kept) {
      Real& weight = weights.pair(q, k);
      Real& gradient = gradients.pair(q, k);
      gradient = logit_gradient<Real>(weight, kept ? gradient : 0, row_terms[q], scales_);
      weight = kept ? weight : 0;
      if constexpr (Settings::kTrainsAlibi) d_alibi += op::chain(gradient, by_alibi.pair(q, k));
    });
    tiles_.weights().store(weights, row, column);
    if constexpr (Settings::kTrainsAlibi) add_to_d_slope(d_alibi, step);
    if constexpr (Settings::kStoresScores) store_scores(gradients, a_.d_scores, step);
    if constexpr (Settings::kHasSlope) apply_slopes<Settings>(gradients, slopes);
    tiles_.d_logits().store(gradients, row, column);
  }

  // Leaves the same in the second set of tiles, and their tangents in the first.
  TRUEATTN_DEVICE void differentiate_scores_twice(Step step) const {
    const Tangents& t = direction();
    Scores dots{}, t_dots{}, d_weights{}, t_d_weights{};
    for_each_slice(step, [&] {
      add_dot_products(dots, tiles_, tiles_);
      if (t.t_q.present) add_dot_products(t_dots, moved(), tiles_);
      if (t.t_k.present) add_dot_products(t_dots, tiles_, moved());
      add_weight_gradients(d_weights, tiles_, tiles_);
      if (t.t_d_out.present) add_weight_gradients(t_d_weights, moved(), tiles_);
      if (t.t_v.present) add_weight_gradients(t_d_weights, tiles_, moved());
    });
    const int row = ScoreGrid::first_row();
    const int column = ScoreGrid::first_column();
    const Entry b = entry(job());
    const int head = job().head + head_of(step);
    const AddedTangent<Settings> added(p_, t, b, head);
    const auto query_at = [&](int q) { return step.tile * kQueries + row + Scores::query(q); };
    Real t_lse[Scores::kQuerySlots], t_row_terms[Scores::kQuerySlots];
    repeat<Scores::kQuerySlots>([&](int q) {
      const int query = lesser(query_at(q), b.queries.count - 1);
      t_lse[q] = *element<Real>(t.t_lse, b, head, query);
      t_row_terms[q] = *element<Real>(tangents_->t_row_terms, b, head, query);
    });
    Scores t_weights, t_d_scores, shares[ShareWeight::kCount], unused_slopes;
    Real d_alibi = 0;
    with_place(step, [&](const auto& place, const BackwardArguments* keeper) {
      const PairMarks<Settings, Scores> marks(tiles_, column, step.tile_class(), p_, place);
      tiles_.make_logits(
          dots, unused_slopes, column, p_, scales_, place, keeper,
          [&](int q, int k, const PairScore<Real>& pair) {
            const int n = row + Scores::query(q);
            const Real weight =
                weight_of(marks.logit(q, k, pair), place.info.shift(n), place.info.log2_sum(n));
            const BackwardTangent<DeviceMath<Real>> x(
                weight, derivatives_at<Settings>(pair),
                {t_dots.pair(q, k) * scales_.scale,
                 added.at(query_at(q), place.first_key + Scores::key(k), pair)},
                t_lse[q],
                {marks.if_kept(q, k, d_weights.pair(q, k) * scales_.keep_scale),
                 place.info.row_term(n)},
                {marks.if_kept(q, k, t_d_weights.pair(q, k) * scales_.keep_scale), t_row_terms[q]});
            t_weights.pair(q, k) = marks.if_kept(q, k, x.t_weight);
            t_dots.pair(q, k) = marks.if_kept(q, k, weight);
            d_weights.pair(q, k) = x.t_d_dot;
            t_d_weights.pair(q, k) = x.d_dot;
            t_d_scores.pair(q, k) = x.t_d_score;
            repeat<ShareWeight::kCount>([&](int i) { shares[i].pair(q, k) = x.share_weights[i]; });
            d_alibi -= x.t_d_score * pair.distance;
          });
    });
    tiles_.weights().store(t_weights, row, column);
    tiles_.d_logits().store(d_weights, row, column);
    moved().weights().store(t_dots, row, column);
    moved().d_logits().store(t_d_weights, row, column);
    if constexpr (Settings::kTrainsAlibi) add_to_d_slope(d_alibi, step);
    if constexpr (Settings::kStoresScores) store_scores(t_d_scores, a_.d_scores, step);
    if constexpr (Settings::kStoresShares)
      repeat<ShareWeight::kCount>(
          [&](int i) { store_scores(shares[i], tangents_->share_weights[i], step); });
  }

  TRUEATTN_DEVICE void add_to_d_slope(Real term, Step step) const {
    const Job job = this->job();
    repeat<5>([&](int i) { term += ptx::shuffle_xor(term, 1 << i); });
    if (slice(job) == 0 && ptx::lane_index() == 0)
      add_exactly(a_.d_slope_sums.data,
                  a_.d_slope_sums.offset(entry(job), job.head + head_of(step)), term);
  }

  // `to` is laid out like the stored dS.
  TRUEATTN_DEVICE void store_scores(const Scores& scores, const Operand& to, Step step) const {
    const Job job = this->job();
    if (slice(job) != 0) return;
    const int first_query = step.tile * kQueries + ScoreGrid::first_row();
    Stored* const corner = static_cast<Stored*>(to.data) + job.first_score +
                           head_of(step) * to.stride[0] + ScoreGrid::first_column();
    const auto row_address = [&](int r) {
      const int query = first_query + Scores::row(r);
      return query < p_.q_len ? corner + query * to.stride[1] : nullptr;
    };
    store_fragment<kType, true>(scores, row_address,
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
    add_d_v(tiles_);
    if constexpr (Settings::kStages == 1) add_d_k(tiles_);
    if constexpr (kTangent) {
      if (direction().t_d_out.present) add_d_v(moved());
      if (direction().t_q.present) add_d_k(moved());
    }
    if constexpr (Settings::kStages == 1 && kSlices == 1) {
      ptx::sync_block();
      prefetch_front(tiles_, walk);
    }
    if constexpr (kMakesDq) {
      add_d_q(d_q, tiles_);
      if constexpr (kTangent) {
        if (direction().t_k.present) add_d_q(d_q, moved());
      }
      // The shuffle changes nothing, but makes the compiler find the address again, not spill it.
      d_q_accumulator({ptx::shuffle(step.tile, 0), step.detail}).store(d_q);
    }
    if constexpr (Settings::kStages == 2) add_d_k(tiles_);
  }

  TRUEATTN_DEVICE static void add_d_q(typename DqGrid::Part& d_q, Tiles tiles) {
    add_mma(d_q, rows_of(tiles.d_logits(), DqGrid::first_row()),
            columns_of(tiles.k(), DqGrid::first_column()));
  }

  TRUEATTN_DEVICE void add_d_k(Tiles tiles) {
    add_mma(d_k_, columns_of(tiles.d_logits(), DkGrid::first_row()),
            columns_of(tiles.q(), DkGrid::first_column()));
  }

  TRUEATTN_DEVICE void add_d_v(Tiles tiles) {
    add_mma(d_v_, columns_of(tiles.weights(), DvGrid::first_row()),
            columns_of(tiles.d_out(), DvGrid::first_column()));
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
  const BackwardTangentArguments* tangents_;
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

template <class Settings>
TRUEATTN_DEVICE void portable_backward_tangent(
    const PortableBackwardTangentParameters& parameters) {
  PortableBackward<Settings>(parameters.backward, &parameters.tangents).run();
}

}  // namespace trueattn::cuda
