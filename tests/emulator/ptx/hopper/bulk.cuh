// The emulator's cuda/kernels/ptx/hopper/bulk.cuh.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "cuda/kernels/tensor_map.h"
#include "hopper/instructions.h"

namespace trueattn::cuda::ptx {

using emulator::commit_stores;
using emulator::fence_async_shared;
using emulator::load_bulk;
using emulator::mbarrier_init;
using emulator::mbarrier_wait;

// Global memory is always coherent here.
inline void fence_async_global() {}

// Not lane 0, which the manual does not promise either. The vote checks that all lanes are here.
inline bool elect_lane() { return ballot(true) != 0 && lane_index() == 5; }

inline void mbarrier_arrive(u32 barrier) { emulator::mbarrier_arrive(barrier, 0); }
inline void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  emulator::mbarrier_arrive(barrier, bytes);
}

// The copies land at once, but reading them without a wait on the barrier is still a race.
inline void mbarrier_arrive_after_copies(u32 barrier) {
  commit_copies();
  wait_for_copies<0>();
  mbarrier_arrive(barrier);
}

inline void prefetch_tensor_map(const TensorMap& map) { emulator::check_tensor_map(&map); }

inline void tma_load(u32 to, const TensorMap& map, int x, int y, int z, int w, u32 barrier) {
  emulator::tma_load(to, &map, {x, y, z, w}, barrier);
}
inline void tma_store(const TensorMap& map, int x, int y, int z, int w, u32 from) {
  emulator::tma_store(&map, {x, y, z, w}, from);
}

inline void store_bulk(void* to, u32 from, int bytes) {
  emulator::store_bulk(to, from, bytes, false);
}
inline void add_bulk(float* to, u32 from, int bytes) {
  emulator::store_bulk(to, from, bytes, true);
}

inline void wait_until_stores_have_read() { emulator::wait_for_stores(false); }
inline void wait_for_stores() { emulator::wait_for_stores(true); }

}  // namespace trueattn::cuda::ptx
