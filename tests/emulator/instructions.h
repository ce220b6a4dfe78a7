// What the headers in ptx/ call. Every kernel variant compiles this, so it includes no standard
// header, and the work is done out of line.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::emulator {

struct Place {
  int thread;
  int block[3];
  int grid[3];
};

const Place& place();

// Shared memory starts here, as it does on hardware, which reserves the first KiB.
constexpr u32 kSharedBase = 1024;

// These check bounds, alignment and races.
const u8* read_shared(u32 address, u32 bytes, u32 alignment);
u8* write_shared(u32 address, u32 bytes, u32 alignment);
void read_global(const void* address, u64 bytes, u32 alignment, bool read_only = false);
void write_global(void* address, u64 bytes, u32 alignment);
// Bounds and alignment alone.
void check_global(const void* address, u64 bytes, u32 alignment);

// `threads` is 0 for all that have not exited.
void sync_barrier(int barrier, int threads);
void arrive_at_barrier(int barrier, int threads);
void sync_warp();
u64 shuffle(u64 value, int from_lane);
u32 ballot(bool vote);
int warp_max(int value);

void copy_async(u32 to, const void* from, int bytes, int source_bytes);
void commit_copies();
void wait_for_copies(int pending_groups);

int load_acquire(const int* address);
void store_release(int* address, int value);
int fetch_add(int* address, int value);
void add_to(i64* address, i64 value);

void load_matrices(u32* registers, int count, bool transposed, u32 row_address);
void store_matrices(const u32* registers, int count, bool transposed, u32 row_address);
void mma(DType type, float* c, const u32* a, u32 b0, u32 b1);

u32 pack(DType type, float low, float high);
float unpack(DType type, u16 bits);
float fast_exp2(float x);
float flush_subnormal(float x);

}  // namespace trueattn::emulator
