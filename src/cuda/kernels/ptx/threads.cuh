// A thread's place in the launch, barriers, and exchanges within a warp.
#pragma once

#include "cuda/kernels/device.cuh"

namespace trueattn::cuda::ptx {

// Blocks have one axis.
TRUEATTN_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TRUEATTN_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarpSize); }
TRUEATTN_DEVICE int warp_index() { return static_cast<int>(threadIdx.x / kWarpSize); }

// Axes 0, 1 and 2 are the grid's x, y and z.
TRUEATTN_DEVICE int block_index(int axis = 0) {
  return static_cast<int>(axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z);
}
TRUEATTN_DEVICE int block_count(int axis = 0) {
  return static_cast<int>(axis == 0 ? gridDim.x : axis == 1 ? gridDim.y : gridDim.z);
}

// All lanes of a warp must reach a barrier at the same instruction. This one uses barrier 0.
TRUEATTN_DEVICE void sync_block() { __syncthreads(); }

// Barriers 1 to 15. `threads`, a multiple of 32, counts those that wait and those that only arrive.
TRUEATTN_DEVICE void sync_barrier(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
TRUEATTN_DEVICE void arrive_at_barrier(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// From here on all 32 lanes must take part. Of these, only sync_warp orders memory accesses.
constexpr u32 kAllLanes = 0xffffffffU;

TRUEATTN_DEVICE void sync_warp() { __syncwarp(); }

// T is a 32-bit or 64-bit number.
template <class T>
TRUEATTN_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(kAllLanes, value, from_lane);
}
template <class T>
TRUEATTN_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

TRUEATTN_DEVICE u32 ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }
TRUEATTN_DEVICE bool warp_any(bool vote) { return __any_sync(kAllLanes, vote) != 0; }
TRUEATTN_DEVICE bool warp_all(bool vote) { return __all_sync(kAllLanes, vote) != 0; }
TRUEATTN_DEVICE int warp_min(int value) { return __reduce_min_sync(kAllLanes, value); }
TRUEATTN_DEVICE int warp_max(int value) { return __reduce_max_sync(kAllLanes, value); }

// For the body of a polling loop; any one thread may call it.
TRUEATTN_DEVICE void sleep(u32 nanoseconds) { __nanosleep(nanoseconds); }

}  // namespace trueattn::cuda::ptx
