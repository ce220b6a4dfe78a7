// A block stays on its multiprocessor and works through one item after another. One warp, the
// scheduler, draws them and finds their visible tiles a few steps ahead; all other warps follow the
// schedule that it posts in shared memory.
#pragma once

#include "cuda/kernels/attention/hopper/pipeline.cuh"
#include "cuda/kernels/attention/ordered_sums.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"

namespace trueattn::cuda::hopper {

enum class ItemKind : int { kEnd, kHidden, kVisible };

// A tile of queries in the forward pass, and of keys in the backward pass. Only a visible one has
// steps.
struct alignas(16) Item {
  ItemKind kind;
  int head;  // The first of its query heads.
  int tile;
  int real_keys;
};

struct alignas(16) ScheduledStep {
  Step step;
  int head;  // Counted from the item's.
  int last;

  TRUEATTN_DEVICE int tile() const { return step.tile; }
};

template <int Offset, bool Packed>
struct ScheduleLayout {
  // More steps would draw tickets earlier, and so start items less nearly in their order.
  static constexpr int kItemStages = 2, kStepStages = 4;
  static constexpr Staged kItems{
      Offset, sizeof(Item) + sizeof(BatchIndex32) + (Packed ? sizeof(Sequence) : 0), kItemStages};
  static constexpr Staged kSteps = kItems.then(sizeof(ScheduledStep), kStepStages);
  using ItemPipeline = Pipeline<kSteps.end(), kItemStages>;
  using StepPipeline = Pipeline<ItemPipeline::kEnd, kStepStages>;
  static constexpr int kEnd = StepPipeline::kEnd;

  TRUEATTN_DEVICE static u32 item(u32 n) {
    constexpr Staged kAt = kItems;
    return stage_of(kAt, n);
  }
  TRUEATTN_DEVICE static Entry entry(const Problem& p, u32 n) {
    const auto b = ptx::load_shared<BatchIndex32>(item(n) + sizeof(Item));
    if constexpr (!Packed) return p.entry(b, false);
    const auto sequence = ptx::load_shared<Sequence>(item(n) + sizeof(Item) + sizeof(b));
    return {b, sequence.queries, sequence.keys, true};
  }
  TRUEATTN_DEVICE static void set_entry(const Problem& p, u32 n, BatchIndex32 b) {
    ptx::store_shared(item(n) + sizeof(Item), b);
    if constexpr (Packed)
      ptx::store_shared(item(n) + sizeof(Item) + sizeof(b), p.sequences[p.batch.flat(b)]);
  }
  TRUEATTN_DEVICE static u32 step(u32 n) {
    constexpr Staged kAt = kSteps;
    return stage_of(kAt, n);
  }

  TRUEATTN_DEVICE static void init(int following_warps) {
    ItemPipeline::init(1, following_warps);
    StepPipeline::init(1, following_warps);
  }
};

template <class Layout>
class TileScheduler {
 public:
  // Calls plan(WorkItem) for each item that this block draws. `tickets` may be null if no item
  // waits for another and there is a block for each.
  template <class Schedule>
  TRUEATTN_DEVICE void run(const WorkOrder& order, int* tickets, Schedule plan) {
    const auto count = static_cast<int>(order.count());
    const bool one_each = count <= ptx::block_count();
    for (;; ++items_) {
      Layout::ItemPipeline::wait_until_free(items_);
      int number = items_ > 0 && one_each ? count : ptx::block_index();
      if (tickets != nullptr && number < count && ptx::lane_index() == 0) {
        number = ptx::fetch_add(tickets, 1);
        // As with `draw_ticket`, the launch's last draw readies the counter for the next launch.
        if (number == count - 1 + (one_each ? 0 : ptx::block_count()))
          ptx::store_global(tickets, 0);
      }
      number = uniform(number);
      if (number >= count) break;
      plan(order.at(number));
    }
    post_item({ItemKind::kEnd, 0, 0, 0});
  }

  // The item's batch entry, which `plan` must set. It takes no registers between uses.
  TRUEATTN_DEVICE void set_entry(const Problem& p, BatchIndex32 b) const {
    if (ptx::elect_lane()) Layout::set_entry(p, items_, b);
    ptx::sync_warp();
  }
  TRUEATTN_DEVICE Entry entry(const Problem& p) const { return Layout::entry(p, items_); }

  // Posts an item, whose kind it finds out, and its steps. describe(n) is as for TileWalk, and
  // locate(step) gives a ScheduledStep but for its `last`.
  template <class Describe, class Locate>
  TRUEATTN_DEVICE void post(Item item, TileWalk walk, Describe describe, Locate locate) {
    Step step = walk.next(describe);
    item.kind = step.exists() ? ItemKind::kVisible : ItemKind::kHidden;
    post_item(item);
    while (step.exists()) {
      ScheduledStep posted = locate(step);
      step = walk.next(describe);
      posted.last = step.exists() ? 0 : 1;
      Layout::StepPipeline::wait_until_free(steps_);
      if (ptx::elect_lane()) {
        ptx::store_shared(Layout::step(steps_), posted);
        ptx::mbarrier_arrive(Layout::StepPipeline::full(steps_));
      }
      ++steps_;
    }
  }

 private:
  TRUEATTN_DEVICE void post_item(Item item) const {
    if (ptx::elect_lane()) {
      ptx::store_shared(Layout::item(items_), item);
      ptx::mbarrier_arrive(Layout::ItemPipeline::full(items_));
    }
  }

  u32 items_ = 0, steps_ = 0;
};

// Each following warp has its own, and must take every step of every item.
template <class Layout>
class ScheduleReader {
 public:
  // Calls work(visible) for each item.
  template <class Work>
  TRUEATTN_DEVICE void for_each_item(Work work) {
    for (;; ++items_) {
      Layout::ItemPipeline::wait_until_full(items_);
      const auto kind = static_cast<ItemKind>(uniform(static_cast<int>(item().kind)));
      if (kind == ItemKind::kEnd) return;
      work(kind == ItemKind::kVisible);
      Layout::ItemPipeline::release(items_);
    }
  }

  // Calls work(n) for the n-th visible item.
  template <class Work>
  TRUEATTN_DEVICE void for_each_visible_item(Work work) {
    u32 n = 0;
    for_each_item([&](bool visible) {
      if (visible) work(n++);
    });
  }

  // These read shared memory each time, so that nothing need stay in registers.
  TRUEATTN_DEVICE Item item() const { return ptx::load_shared<Item>(Layout::item(items_)); }
  TRUEATTN_DEVICE Entry entry(const Problem& p) const { return Layout::entry(p, items_); }

  TRUEATTN_DEVICE ScheduledStep next_step() {
    Layout::StepPipeline::wait_until_full(steps_);
    auto step = ptx::load_shared<ScheduledStep>(Layout::step(steps_));
    step.last = uniform(step.last);
    Layout::StepPipeline::release(steps_++);
    return step;
  }

  // Of the latest step, among all of the block's.
  TRUEATTN_DEVICE u32 step_number() const { return steps_ - 1; }

  // Calls work(step, its number) for each of the item's.
  template <class Work>
  TRUEATTN_DEVICE void for_each_step(Work work) {
    ScheduledStep step;
    do {
      step = next_step();
      work(step, step_number());
    } while (step.last == 0);
  }

 private:
  u32 items_ = 0, steps_ = 0;
};

}  // namespace trueattn::cuda::hopper
