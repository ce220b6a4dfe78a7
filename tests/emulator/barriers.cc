// Barriers of a block. As on hardware they count whole warps.
#include <bit>

#include "state.h"

namespace trueattn::emulator {
namespace {

struct Arrival {
  int barrier, threads;
  bool waits;
};

void release_warp(Clock& clock) {
  for (const Thread& lane : current->warp->lanes) clock.join(lane.known);
  release(clock);
}

void open_if_complete(Block& block, Barrier& barrier) {
  const int expected = barrier.threads == 0 ? block.live_warps : barrier.threads / kLanes;
  if (barrier.arrived_warps == 0 || std::popcount(barrier.arrived_warps) < expected) return;
  for (u32 held = barrier.held_warps; held != 0; held &= held - 1) {
    Warp& warp = block.warps[std::countr_zero(held)];
    warp.held = false;
    for (Thread& lane : warp.lanes) lane.known.join(barrier.clock);
  }
  barrier = {};
}

void check_arrival(const Arrival& arrival) {
  if (arrival.barrier < 0 || arrival.barrier > 15) fault("there is no barrier ", arrival.barrier);
  if (arrival.threads % kLanes != 0 || arrival.threads > block_threads()) {
    fault("a barrier counts ", arrival.threads, " threads of a block of ", block_threads());
  }
  const Barrier& barrier = current->block->barriers[arrival.barrier];
  if (barrier.arrived_warps != 0 && barrier.threads != arrival.threads) {
    fault("warps disagree on the count of barrier ", arrival.barrier, ": ", barrier.threads,
          " and ", arrival.threads);
  }
  if ((barrier.arrived_warps >> warp_of(*current) & 1) != 0) {
    fault("a warp arrives twice at barrier ", arrival.barrier, " before it opens");
  }
}

void arrive(std::span<void* const, kLanes> operands) {
  const Arrival& first = *static_cast<Arrival*>(operands[0]);
  check_arrival(first);
  Barrier& barrier = current->block->barriers[first.barrier];
  for (void* operand : operands) {
    const Arrival& lane = *static_cast<Arrival*>(operand);
    if (lane.barrier != first.barrier || lane.threads != first.threads ||
        lane.waits != first.waits) {
      fault("the lanes of a warp are at different barriers");
    }
  }
  barrier.threads = first.threads;
  barrier.arrived_warps |= 1U << warp_of(*current);
  release_warp(barrier.clock);
  if (first.waits) {
    barrier.held_warps |= 1U << warp_of(*current);
    current->warp->held = true;
  }
  open_if_complete(*current->block, barrier);
}

void order_lanes(std::span<void* const, kLanes> /*operands*/) {
  Clock clock;
  release_warp(clock);
  for (Thread& lane : current->warp->lanes) lane.known = clock;
}

}  // namespace

void sync_barrier(int barrier, int threads) {
  Arrival arrival{barrier, threads, true};
  across_warp("a barrier", arrive, &arrival);
}

void arrive_at_barrier(int barrier, int threads) {
  if (threads == 0) fault("bar.arrive needs a count");
  Arrival arrival{barrier, threads, false};
  across_warp("a barrier", arrive, &arrival);
}

void sync_warp() { across_warp("sync_warp", order_lanes, nullptr); }

void on_warp_exit(Block& block) { open_if_complete(block, block.barriers[0]); }

}  // namespace trueattn::emulator
