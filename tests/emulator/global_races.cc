#include "global_races.h"

#include <sys/mman.h>

#include <algorithm>

#include "device_memory.h"
#include "state.h"

namespace trueattn::emulator {
namespace {

struct Stamp {
  i64 block;
  int thread;
  u32 time;

  bool operator==(const Stamp&) const = default;
};

Stamp stamp_now() { return {current->block->number, current->place.thread, now}; }

// For a stamp of the running thread's own block.
bool follows(const Stamp& earlier) {
  return earlier.thread == current->place.thread ||
         earlier.time < current->known.time[earlier.thread / kLanes];
}

// By block.
using Knowledge = std::map<i64, Clock>;

void merge(Knowledge& into, const Knowledge& from) {
  for (const auto& [block, clock] : from) into[block].join(clock);
}

// What a block's threads have learned of other blocks. Their clocks say who else has heard of it.
class Acquisitions : public BlockState {
 public:
  void add(const Knowledge& learned) {
    std::vector<Acquisition>& mine = by_thread_[current->place.thread];
    mine.push_back({stamp_now(), learned});
    if (mine.size() > 1) merge(mine.back().all_learned, mine.end()[-2].all_learned);
  }

  bool cover(const Stamp& write) const {
    return std::ranges::any_of(by_thread_, [&](const auto& item) {
      const Knowledge& known = latest_heard(item.second);
      const auto clock = known.find(write.block);
      return clock != known.end() && write.time < clock->second.time[write.thread / kLanes];
    });
  }

  Knowledge for_release() const {
    Knowledge all;
    for (const auto& [thread, list] : by_thread_) merge(all, latest_heard(list));
    release(all[current->block->number]);
    return all;
  }

 private:
  struct Acquisition {
    Stamp at;
    Knowledge all_learned;
  };

  static const Knowledge& latest_heard(const std::vector<Acquisition>& list) {
    static const Knowledge kNothing;
    const auto found =
        std::find_if(list.rbegin(), list.rend(), [](const auto& one) { return follows(one.at); });
    return found == list.rend() ? kNothing : found->all_learned;
  }

  std::map<int, std::vector<Acquisition>> by_thread_;
};

// For each byte of an allocation, the index of its latest write's stamp, or 0.
class Shadow {
 public:
  explicit Shadow(size_t bytes)
      : bytes_(bytes * sizeof(u32)),
        writes_(static_cast<u32*>(mmap(nullptr, bytes_, PROT_READ | PROT_WRITE,
                                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {}
  ~Shadow() { munmap(writes_, bytes_); }
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;

  std::span<u32> writes(size_t offset, size_t bytes) const { return {writes_ + offset, bytes}; }

 private:
  size_t bytes_;
  u32* writes_;
};

std::map<const u8*, Shadow> shadows;  // Of the allocations that this launch has written.
std::vector<Stamp> stamps;
std::map<const int*, Knowledge> released;

void check_follows(std::span<const u32> writes, const char* kind, size_t offset, size_t size) {
  u32 checked = 0;
  for (const u32 index : writes) {
    if (index == 0 || index == checked) continue;
    checked = index;
    const Stamp& write = stamps[index];
    const bool same_block = write.block == current->block->number;
    if (same_block ? follows(write) : block_state<Acquisitions>().cover(write)) continue;
    fault("a race in global memory: nothing orders a ", kind, " at offset ", offset,
          " of an allocation of ", size, " after the write by thread ", write.thread, " of block ",
          write.block);
  }
}

}  // namespace

void forget_global_writes() {
  shadows.clear();
  stamps.resize(1);
  released.clear();
}

void read_global(const void* address, u64 bytes, u32 alignment, bool read_only) {
  check_global(address, bytes, alignment);
  if (bytes == 0) return;
  const std::span<const u8> allocation = latest_checked_allocation();
  const auto shadow = shadows.find(allocation.data());
  if (shadow == shadows.end()) return;
  const size_t offset = static_cast<const u8*>(address) - allocation.data();
  const std::span<const u32> writes = shadow->second.writes(offset, bytes);
  check_follows(writes, "read", offset, allocation.size());
  if (read_only && std::ranges::any_of(writes, [](u32 index) { return index != 0; })) {
    fault("a read-only load, which may be stale, of memory that this launch has written");
  }
}

void write_global(void* address, u64 bytes, u32 alignment) {
  check_global(address, bytes, alignment);
  const std::span<const u8> allocation = latest_checked_allocation();
  const size_t offset = static_cast<const u8*>(address) - allocation.data();
  const std::span<u32> writes =
      shadows.try_emplace(allocation.data(), allocation.size()).first->second.writes(offset, bytes);
  check_follows(writes, "write", offset, allocation.size());
  if (stamps.back() != stamp_now()) stamps.push_back(stamp_now());
  std::ranges::fill(writes, stamps.size() - 1);
}

void acquire_global(const int* address) {
  const auto found = released.find(address);
  if (found != released.end()) block_state<Acquisitions>().add(found->second);
}

void store_release(int* address, int value) {
  check_global(address, sizeof(int), sizeof(int));
  released[address] = block_state<Acquisitions>().for_release();
  *address = value;
  let_other_blocks_run();
}

int fetch_add(int* address, int value) {
  check_global(address, sizeof(int), sizeof(int));
  const int old = *address;
  *address = static_cast<int>(static_cast<u32>(old) + static_cast<u32>(value));
  let_other_blocks_run();
  return old;
}

void add_to(i64* address, i64 value) {
  check_global(address, sizeof(i64), sizeof(i64));
  *address = static_cast<i64>(static_cast<u64>(*address) + static_cast<u64>(value));
  let_other_blocks_run();
}

}  // namespace trueattn::emulator
