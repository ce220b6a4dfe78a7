// Stands in for cuda/kernels/ptx/threads.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "instructions.h"

namespace trueattn::cuda::ptx {

inline int thread_index() { return emulator::place().thread; }
inline int lane_index() { return thread_index() % kWarpSize; }
inline int warp_index() { return thread_index() / kWarpSize; }
inline int block_index(int axis = 0) { return emulator::place().block[axis]; }
inline int block_count(int axis = 0) { return emulator::place().grid[axis]; }

inline void sync_block() { emulator::sync_barrier(0, 0); }
using emulator::arrive_at_barrier;
using emulator::sync_barrier;

constexpr u32 kAllLanes = 0xffffffffU;

using emulator::sync_warp;

template <class T>
T shuffle(T value, int from_lane) {
  if constexpr (sizeof(T) == 4) {
    return bits_as<T>(static_cast<u32>(emulator::shuffle(bits_as<u32>(value), from_lane)));
  } else {
    return bits_as<T>(emulator::shuffle(bits_as<u64>(value), from_lane));
  }
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, lane_index() ^ lane_mask);
}

using emulator::ballot;
using emulator::warp_max;
inline bool warp_any(bool vote) { return ballot(vote) != 0; }
inline bool warp_all(bool vote) { return ballot(vote) == kAllLanes; }
inline int warp_min(int value) { return ~warp_max(~value); }

inline void sleep(u32 /*nanoseconds*/) {}

}  // namespace trueattn::cuda::ptx
