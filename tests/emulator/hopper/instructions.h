// What the headers in ptx/hopper call. Like ../instructions.h, it includes no standard header.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::emulator {

// One thread's operands of a warpgroup MMA.
struct Product {
  DType type;
  int columns;
  bool transposed_b;
  bool accumulate;
  float* sums;
  const u32* a_registers;  // Null if A lies in shared memory.
  u64 a, b;
};

void wgmma_fence();
void wgmma(const Product& product);
void wgmma_commit();
void wgmma_wait(int pending_groups);
void set_registers(int count, bool grow);

void fence_async_shared();

void mbarrier_init(u32 barrier, int arrivals);
void mbarrier_arrive(u32 barrier, int expected_bytes);
void mbarrier_wait(u32 barrier, u32 parity);

void check_tensor_map(const void* map);
void tma_load(u32 to, const void* map, const int (&corner)[4], u32 barrier);
void tma_store(const void* map, const int (&corner)[4], u32 from);
void load_bulk(u32 to, const void* from, int bytes, u32 barrier);
void store_bulk(void* to, u32 from, int bytes, bool add);
void commit_stores();
void wait_for_stores(bool until_written);

}  // namespace trueattn::emulator
