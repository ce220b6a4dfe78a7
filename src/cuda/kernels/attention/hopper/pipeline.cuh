// How the warps of a block hand buffers to each other.
#pragma once

#include "cuda/kernels/attention/hopper/tiles.cuh"

namespace trueattn::cuda::hopper {

// The same value from lane 0. The compiler then knows that all lanes agree, and keeps what follows
// from it, such as descriptors, in the warp's own registers.
template <class T>
TRUEATTN_DEVICE T uniform(T value) {
  return ptx::shuffle(value, 0);
}

// One arrival for all that the warp's lanes have done.
TRUEATTN_DEVICE void arrive_as_warp(u32 barrier) {
  ptx::sync_warp();
  if (ptx::elect_lane()) ptx::mbarrier_arrive(barrier);
}

// The address of the stage that a buffer's n-th use takes.
TRUEATTN_DEVICE u32 stage_of(Staged buffer, u32 n) {
  return ptx::shared_base() + buffer.offset + n % buffer.stages * buffer.stage_bytes;
}

// A full and a free mbarrier for each stage of a buffer, from this offset in shared memory on. Each
// side counts the buffer's uses, and whole warps call all but `init`.
template <int Offset, int Stages>
struct Pipeline {
  static constexpr int kEnd = Offset + Stages * 16;

  TRUEATTN_DEVICE static void init(int filling_arrivals, int reading_warps) {
#pragma unroll
    for (int stage = 0; stage < Stages; ++stage) {
      ptx::mbarrier_init(full(stage), filling_arrivals);
      ptx::mbarrier_init(free(stage), reading_warps);
    }
  }

  TRUEATTN_DEVICE static u32 full(u32 n) { return stage_of({Offset, 16, Stages}, n); }
  TRUEATTN_DEVICE static u32 free(u32 n) { return full(n) + 8; }

  TRUEATTN_DEVICE static void wait_until_free(u32 n) {
    ptx::mbarrier_wait(free(n), (n / Stages + 1) % 2);
  }
  TRUEATTN_DEVICE static void wait_until_full(u32 n) {
    ptx::mbarrier_wait(full(n), n / Stages % 2);
  }
  // A warp whose own loads read what TMA will overwrite must `fence_async_shared` first: its
  // arrival can overtake them. An MMA's reads have ended when it has been waited for.
  TRUEATTN_DEVICE static void release(u32 n) { arrive_as_warp(free(n)); }

  // Keeps the arithmetic on these registers ahead of a wait for MMAs that follows, for one who
  // holds stage n. ptxas moves such a wait to the top of its basic block, and then nothing would
  // overlap the MMA; the loop of a wait that returns at once starts a new block.
  template <class Registers>
  TRUEATTN_DEVICE static void compute_first(Registers& registers, u32 n) {
    pin(registers);
    wait_until_full(n);
  }
};

// A warp's bulk loads: start(barrier) issues `bytes` of them in one lane, and they count as one
// arrival.
template <class Start>
TRUEATTN_DEVICE void fill(u32 barrier, int bytes, Start start) {
  if (ptx::elect_lane()) {
    ptx::mbarrier_arrive_expecting(barrier, bytes);
    start(barrier);
  }
}

// Loads tiles that may end in padding. TMA zeroes only what lies outside a tensor, and
// a weight of 0 times a NaN is NaN, so such tiles land at a barrier of the loading warp's own,
// which clears the padding before it passes them on.
template <int Offset>
class PaddingFilter {
 public:
  static constexpr int kEnd = Offset + 16;

  TRUEATTN_DEVICE static void init() { ptx::mbarrier_init(landing(), 1); }

  // As `fill`. Of the `rows` up to the tensor's end, the first `real_rows` are not padding.
  template <class Start, class... Tiles>
  TRUEATTN_DEVICE void fill(u32 barrier, int bytes, Start start, int first_row, int real_rows,
                            int rows, Tiles... tiles) {
    const bool padded = real_rows < rows && ((real_rows < first_row + Tiles::kRows) || ...);
    hopper::fill(padded ? landing() : barrier, bytes, start);
    if (!padded) return;
    ptx::mbarrier_wait(landing(), parity_);
    parity_ ^= 1;
    (tiles.clear_from(greater(real_rows - first_row, 0)), ...);
    ptx::fence_async_shared();
    arrive_as_warp(barrier);
  }

 private:
  TRUEATTN_DEVICE static u32 landing() { return ptx::shared_base() + Offset; }

  u32 parity_ = 0;
};

// Sets up a block's barriers by init(), then runs produce(warp) in the first warpgroup and
// consume(consumer, its warp) in the others, which take most of its registers.
template <int Consumers, int ConsumerRegisters, class Init, class Produce, class Consume>
TRUEATTN_DEVICE void specialize_warps(Init init, Produce produce, Consume consume) {
  // What the compiler gives each thread of a block that has a multiprocessor to itself.
  constexpr int kAtLaunch = 65536 / ((Consumers + 1) * kGroupThreads) / 8 * 8;
  if (ptx::thread_index() == 0) {
    init();
    ptx::fence_async_shared();
  }
  ptx::sync_block();
  const u32 warp = uniform(ptx::warp_index());
  if (warp < kGroupWarps) {
    ptx::shrink_registers<kAtLaunch - Consumers*(ConsumerRegisters - kAtLaunch)>();
    produce(warp);
  } else {
    ptx::grow_registers<ConsumerRegisters>();
    consume(warp / kGroupWarps - 1, warp % kGroupWarps);
  }
}

}  // namespace trueattn::cuda::hopper
