// The Tensor Memory Accelerator (TMA), and the barriers in shared memory that report on it.
//
// TMA and warpgroup MMAs reach memory by their own route, the "async proxy". What a
// thread wrote is visible to them only after that thread's fence, and what it reads they may
// overwrite only after one.
#pragma once

#include "cuda/kernels/device.cuh"
#include "cuda/kernels/tensor_map.h"

namespace trueattn::cuda::ptx {

TRUEATTN_DEVICE void fence_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
TRUEATTN_DEVICE void fence_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

// True in one lane, always the same. All 32 must call it. Unlike a test of the lane index, it tells
// the compiler that a bulk copy under it is issued once, which spares a loop over the lanes.
TRUEATTN_DEVICE bool elect_lane() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected != 0;
}

// An mbarrier takes 8 aligned bytes. A phase ends when it has had its arrivals and the bytes that
// they announced.
TRUEATTN_DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
TRUEATTN_DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
TRUEATTN_DEVICE void mbarrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's earlier `copy_async` calls have landed.
TRUEATTN_DEVICE void mbarrier_arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits while the number of phases that have ended has this parity.
TRUEATTN_DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred p;\n"
      "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra AGAIN; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Tensor maps have four axes here, and lie in the kernel's parameters.
TRUEATTN_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to load the box whose corner is (x, y, z, w). The barrier counts all of its bytes, those
// outside the tensor too. x must lie on a multiple of 16 bytes.
TRUEATTN_DEVICE void tma_load(u32 to, const TensorMap& map, int x, int y, int z, int w,
                              u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(barrier)
      : "memory");
}

// Writes whole 16-byte pieces, also where a row of the tensor ends within one.
TRUEATTN_DEVICE void tma_store(const TensorMap& map, int x, int y, int z, int w, u32 from) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(
          &map),
      "r"(x), "r"(y), "r"(z), "r"(w), "r"(from)
      : "memory");
}

// For these three, both addresses and the size are multiples of 16.
TRUEATTN_DEVICE void load_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}
TRUEATTN_DEVICE void store_bulk(void* to, u32 from, int bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
TRUEATTN_DEVICE void add_bulk(float* to, u32 from, int bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
      "r"(from), "r"(bytes)
      : "memory");
}

// Makes a group of this thread's stores and additions since the last one.
TRUEATTN_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Wait until all of this thread's groups have read shared memory, or have written global memory.
TRUEATTN_DEVICE void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
TRUEATTN_DEVICE void wait_for_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace trueattn::cuda::ptx
