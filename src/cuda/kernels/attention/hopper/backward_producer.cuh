// The first warpgroup of a backward block: a scheduler, a loader, and for each consumer a warp that
// adds its blocks of dQ in global memory.
#pragma once

#include "cuda/kernels/attention/hopper/backward_shared.cuh"

namespace trueattn::cuda::hopper {

template <class Settings>
class BackwardProducer {
  using Shared = BackwardShared<Settings>;

 public:
  TRUEATTN_DEVICE explicit BackwardProducer(const BackwardParameters& parameters)
      : in_(parameters), a_(parameters.arguments), p_(a_.problem) {}

  TRUEATTN_DEVICE void run(int warp) {
    if (warp == 0) {
      plan();
    } else if (warp == 1) {
      load();
    } else if constexpr (Settings::kMakesDq) {
      add_d_q(warp - 2);
    }
  }

 private:
  // Steps go from the last tile of queries to the first, and through all heads for each. Under a
  // causal mask or a window, a tile of keys then never gets ahead of the one that it waits for.
  TRUEATTN_DEVICE void plan() {
    const int heads = in_.heads_per_block;
    TileScheduler<typename Shared::Schedule> scheduler;
    scheduler.run(a_.order, a_.tickets, [&](WorkItem work) {
      const TilePlace in_slab = a_.key_tiles.at(p_, work.entry, work.tile, Settings::kPacked);
      scheduler.set_entry(p_, a_.slab.in_problem(in_slab.b));
      const Entry b = scheduler.entry(p_);
      const int head = a_.slab.first_head + work.unit * heads;
      const int key_tile = a_.slab.first_key / Settings::kKeys + in_slab.tile;
      const KeyRange near = query_tiles_near<Settings::kSegments>(
          p_, a_.summaries, b, {Settings::kQueries, Settings::kKeys}, key_tile);
      const int candidates = (near.end - near.begin) * heads;
      const auto query_tile = [&](int n) { return near.end - 1 - n / heads; };
      const auto describe = [&](int n) {
        const QueryTileClasses<Settings::kSegments, Settings::kMaskKinds, true> classes(
            p_, a_.summaries, scheduler.entry(p_), head + n % heads, query_tile(n));
        u32 detail = classes.of(key_tile).bits;
        if (Settings::kMakesDq && detail != 0) {
          detail |= (classes.visible_before(key_tile) + 1) << TileClass::kBits;
        }
        return detail;
      };
      scheduler.post(
          {{}, head, key_tile, EntryRanges(p_, b).kv_len}, TileWalk(0, candidates), describe,
          [&](Step step) {
            return ScheduledStep{{query_tile(step.tile), step.detail}, step.tile % heads, 0};
          });
    });
  }

  TRUEATTN_DEVICE void load() {
    ptx::prefetch_tensor_map(in_.maps.q);
    ptx::prefetch_tensor_map(in_.maps.d_out);
    ptx::prefetch_tensor_map(in_.maps.k);
    ptx::prefetch_tensor_map(in_.maps.v);
    schedule_.for_each_visible_item([&](u32 visible) {
      const int real_queries = EntryRanges(p_, schedule_.entry(p_)).q_len;
      bool first = true;
      schedule_.for_each_step([&](ScheduledStep step, u32 n) {
        load_step(step, n, real_queries);
        // The previous item holds its keys longer than it holds a stage.
        if (first) load_keys(visible);
        first = false;
      });
    });
    if constexpr (Shared::Bits::kExist) Shared::Bits::finish_loading();
  }

  TRUEATTN_DEVICE void load_keys(u32 n) {
    const Item item = schedule_.item();
    const int key = item.tile * Settings::kKeys;
    const auto start = [&](u32 barrier) {
      const KeySource keys(p_, schedule_.entry(p_), item.head);
      Shared::k(n).load(in_.maps.k, in_.planes.k.at(keys), key, 0, barrier);
      Shared::v(n).load(in_.maps.v, in_.planes.v.at(keys), key, 0, barrier);
    };
    Shared::KeyPipeline::wait_until_free(n);
    filter_.fill(Shared::KeyPipeline::full(n),
                 Shared::KTile::kLoadedBytes + Shared::VTile::kLoadedBytes, start, key,
                 item.real_keys, p_.kv_tokens - schedule_.entry(p_).keys.first, Shared::k(n),
                 Shared::v(n));
  }

  TRUEATTN_DEVICE void load_step(ScheduledStep step, u32 n, int real_queries) {
    constexpr int kInfoBytes = Shared::Info::layout().bytes;
    constexpr int kBytes = Shared::QTile::kLoadedBytes + Shared::OutTile::kLoadedBytes +
                           (Settings::kBias ? BiasTile<Settings>::kLoadedBytes : 0) + kInfoBytes;
    const Item item = schedule_.item();
    const Entry b = schedule_.entry(p_);
    const int head = item.head + step.head;
    const int query = step.tile() * Settings::kQueries;
    const int key = item.tile * Settings::kKeys;
    const auto start = [&](u32 barrier) {
      Shared::q(n).load(in_.maps.q, in_.planes.q.of_queries(b, head), query, 0, barrier);
      Shared::d_out(n).load(in_.maps.d_out, in_.planes.d_out.of_queries(b, head), query, 0,
                            barrier);
      if constexpr (Settings::kBias) {
        Shared::bias(n).load(in_.maps.bias, in_.planes.bias.at(b, head),
                             Settings::kBiasByQuery ? query : 0, key, barrier);
      }
      const int slot = first_query_slot(b, Settings::kQueries) + step.tile();
      ptx::load_bulk(Shared::info(n).address, element<char>(a_.query_info, b, head, slot),
                     kInfoBytes, barrier);
    };
    Shared::StepPipeline::wait_until_free(n);
    filter_.fill(Shared::StepPipeline::full(n), kBytes, start, query, real_queries,
                 p_.q_tokens - b.queries.first, Shared::q(n), Shared::d_out(n));
    if constexpr (Shared::Bits::kExist) {
      Shared::bits(n).load(p_, a_.summaries, schedule_.entry(p_), head, query, key,
                           step.step.tile_class(), Shared::StepPipeline::full(n));
    }
  }

  // A block's semaphore is one more than the last tile of keys that has added to it. The first one
  // stores instead, so the sums need no zeroing.
  TRUEATTN_DEVICE void add_d_q(int consumer) {
    schedule_.for_each_visible_item([&](u32) {
      schedule_.for_each_step([&](ScheduledStep step, u32 n) {
        const Item item = schedule_.item();
        const int row = step.tile() * Settings::kQueries + Shared::d_q_row(consumer);
        const int column = Shared::d_q_column(consumer);
        const Entry b = schedule_.entry(p_);
        const i64 head = flat_head_of(p_, b, item.head + step.head);
        const int block = column / Shared::kDqColumns;
        float* const sums = in_.d_q.strip<float>(head, b, row, block);
        int* const semaphore = in_.d_q.semaphore(head, b, row / kGroupRows, block);
        const int all_strips =
            Settings::kPacked ? (b.queries.count + kWarpRows - 1) / kWarpRows : in_.d_q.strips;
        const int strips = lesser(all_strips - row / kWarpRows, kGroupWarps);
        const int bytes = column < p_.dim ? strips * (Shared::kDqBytes / kGroupWarps) : 0;
        const auto turn = static_cast<int>(step.step.extra());
        const u32 use = Shared::d_q_use(n, consumer);
        if (ptx::elect_lane()) {
          if (bytes > 0 && turn > 0) semaphore_wait(semaphore, turn);
          ptx::fence_async_global();
          Shared::DqPipeline::wait_until_full(use);
          if (bytes > 0 && turn > 0) ptx::add_bulk(sums, Shared::d_q(consumer), bytes);
          if (bytes > 0 && turn == 0) ptx::store_bulk(sums, Shared::d_q(consumer), bytes);
          ptx::commit_stores();
          ptx::wait_until_stores_have_read();
          ptx::mbarrier_arrive(Shared::DqPipeline::free(use));
          ptx::wait_for_stores();
          ptx::fence_async_global();
          if (bytes > 0) ptx::store_release(semaphore, item.tile + 1);
        }
        ptx::sync_warp();
      });
    });
  }

  const BackwardParameters& in_;
  const BackwardArguments& a_;
  const Problem& p_;
  ScheduleReader<typename Shared::Schedule> schedule_;
  typename Shared::Filter filter_;
};

}  // namespace trueattn::cuda::hopper
