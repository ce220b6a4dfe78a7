// Instructions for which the lanes of a warp meet.
#include <bit>
#include <climits>

#include "state.h"

namespace trueattn::emulator {
namespace {

struct Exchange {
  u64 value;
  int from_lane;
  u64 result;
};

Exchange& exchange_of(void* operand) { return *static_cast<Exchange*>(operand); }

void run_shuffle(std::span<void* const, kLanes> lanes) {
  for (void* lane : lanes) {
    Exchange& mine = exchange_of(lane);
    mine.result = exchange_of(lanes[mine.from_lane & (kLanes - 1)]).value;
  }
}

void run_ballot(std::span<void* const, kLanes> lanes) {
  u64 votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) votes |= exchange_of(lanes[lane]).value << lane;
  for (void* lane : lanes) exchange_of(lane).result = votes;
}

void run_max(std::span<void* const, kLanes> lanes) {
  int most = INT_MIN;
  for (void* lane : lanes) most = greater(most, static_cast<int>(exchange_of(lane).value));
  for (void* lane : lanes) exchange_of(lane).result = static_cast<u32>(most);
}

u64 exchange(const char* name, WarpOperation operation, u64 value, int from_lane = 0) {
  Exchange mine{value, from_lane, 0};
  across_warp(name, operation, &mine);
  return mine.result;
}

}  // namespace

void across_warp(const char* name, WarpOperation operation, void* operands) {
  Thread& thread = *current;
  Warp& warp = *thread.warp;
  if (warp.arrived != 0 && warp.operation != operation) {
    fault("the lanes of a warp diverge: this one is at ", name, ", another at ",
          warp.lanes[std::countr_zero(warp.arrived)].waiting_for);
  }
  thread.waiting_for = name;
  warp.operation = operation;
  warp.operands[thread.place.thread & (kLanes - 1)] = operands;
  warp.arrived |= thread.lane_bit;
  if (warp.arrived == kAllLanes) {
    warp.arrived = 0;
    operation(warp.operands);
    warp.ready = kAllLanes;
  }
  suspend();
}

u64 shuffle(u64 value, int from_lane) {
  return exchange("a shuffle", run_shuffle, value, from_lane);
}

u32 ballot(bool vote) { return static_cast<u32>(exchange("a vote", run_ballot, vote ? 1 : 0)); }

int warp_max(int value) {
  return static_cast<int>(exchange("a reduction", run_max, static_cast<u32>(value)));
}

}  // namespace trueattn::emulator
