// The emulated machine's threads, warps and blocks.
#pragma once

#include <map>
#include <vector>

#include "fiber.h"
#include "machine.h"

namespace trueattn::emulator {

constexpr u32 kAllLanes = 0xffffffffU;

struct Warp;
struct Block;

// A cp.async that has not been waited for.
struct Copy {
  const void* from;
  u32 to;
  int bytes, source_bytes;
  int group;
};

struct Thread {
  Fiber fiber;
  Warp* warp = nullptr;
  Block* block = nullptr;
  u32 lane_bit = 0;
  Place place{};
  const char* waiting_for = nullptr;
  Clock known;

  std::vector<Copy> copies;
  int open_group = 0;

  // The latest load_acquire.
  const int* polled = nullptr;
  int polled_value = 0;
};

// Members of type u32 are sets of lanes.
struct Warp {
  std::array<Thread, kLanes> lanes;
  u32 ready = 0;
  u32 polling = 0;  // They become ready again in the scheduler's next round.
  u32 exited = 0;

  u32 arrived = 0;  // At `operation`.
  WarpOperation operation = nullptr;
  std::array<void*, kLanes> operands{};

  bool held = false;  // By a barrier.
};

struct Barrier {
  u32 arrived_warps = 0;
  u32 held_warps = 0;
  int threads = 0;  // 0 for all that have not exited.
  Clock clock;
};

// The latest accesses to 16 bytes of shared memory. Forgetting one can only hide a race.
struct Cell {
  struct Access {
    u32 time;
    u16 thread;  // With kWholeWarp if its warp acted as one.
    u16 bytes;   // One bit for each.
  };
  static constexpr u16 kWholeWarp = 0x8000;

  std::array<Access, 4> writes, reads;
  u16 bytes_being_written, bytes_being_read;
  u32 unfinished_reads;
};

struct Block {
  i64 number = 0;  // In the grid's row-major order.
  std::array<Warp, kMaxWarps> warps;
  int warp_count = 0;
  int live_warps = 0;
  std::array<Barrier, 16> barriers;

  std::vector<u8> shared;
  std::vector<Cell> cells;
  i64 unfinished_bytes = 0;

  std::map<std::type_index, std::unique_ptr<BlockState>> states;
};

// One launch runs at a time in a process.
__attribute__((visibility("hidden"))) extern Thread* current;
__attribute__((visibility("hidden"))) extern u32 now;  // Advanced by every release.

inline int warp_of(const Thread& thread) { return thread.place.thread / kLanes; }

// Runs other threads until this one is ready again and its warp is not held.
void suspend();

// After an atomic write. A block that waits for it goes first, and so sees what came too late.
void let_other_blocks_run();

// Barriers that count all threads no longer wait for a warp that has exited.
void on_warp_exit(Block& block);

// Accesses of a matrix instruction to the row whose address `lane` gave. Such a read comes before
// all that its warp does next, but another lane needs a barrier to see such a write.
const u8* read_shared_for_warp(const Thread& lane, u32 address, u32 bytes);
u8* write_shared_for_lane(const Thread& lane, u32 address, u32 bytes);

}  // namespace trueattn::emulator
