// Shared memory, with a race detector: two accesses conflict unless barriers order them, whatever
// order the scheduler happened to choose.
#include "state.h"

namespace trueattn::emulator {
namespace {

constexpr u32 kCellBytes = 16;

// Checks the accesses of one thread, or of its warp, to a range of shared memory.
class Accessor {
 public:
  Accessor(const Thread& thread, u32 address, u32 bytes, u16 flags = 0)
      : thread_(thread),
        address_(address),
        bytes_(bytes),
        id_(static_cast<u16>(thread.place.thread | flags)) {}

  // Calls `visit` with each cell and the bits of the range's bytes in it.
  template <class Visit>
  void each_cell(const Visit& visit) const {
    u32 offset = address_ - kSharedBase;
    Cell* cell = &thread_.block->cells[offset / kCellBytes];
    for (const u32 end = offset + bytes_; offset < end; ++cell) {
      const u32 count = lesser(end - offset, kCellBytes - offset % kCellBytes);
      visit(*cell, static_cast<u16>(((1U << count) - 1) << offset % kCellBytes));
      offset += count;
    }
  }

  void check_read(const Cell& cell, u16 bytes) const {
    if ((cell.bytes_being_written & bytes) != 0) report_unfinished("read", "write");
    for (const Cell::Access& write : cell.writes) {
      if ((write.bytes & bytes) != 0 && !follows(write)) report_race("read", "write", write);
    }
  }

  // Also forgets what the write supersedes.
  void check_write(Cell& cell, u16 bytes) const {
    if ((cell.bytes_being_written & bytes) != 0) report_unfinished("write", "write");
    if ((cell.bytes_being_read & bytes) != 0) report_unfinished("write", "read");
    supersede(cell.writes, bytes, "write");
    supersede(cell.reads, bytes, "read");
  }

  void record_read(Cell& cell, u16 bytes) const {
    record(cell.reads[warp_of(thread_) % cell.reads.size()], bytes);
  }

  void record_write(Cell& cell, u16 bytes) const {
    Cell::Access* slot = cell.writes.data();
    for (Cell::Access& write : cell.writes) {
      if (write.bytes == 0 || (write.thread == id_ && write.time == now))
        return record(write, bytes);
      if (write.time < slot->time) slot = &write;
    }
    record(*slot, bytes);
  }

 private:
  bool follows(const Cell::Access& earlier) const {
    const int warp = (earlier.thread & ~Cell::kWholeWarp) / kLanes;
    if (earlier.time < thread_.known.time[warp]) return true;
    if ((earlier.thread & Cell::kWholeWarp) != 0) return warp == warp_of(thread_);
    return earlier.thread == thread_.place.thread;
  }

  void supersede(std::array<Cell::Access, 4>& accesses, u16 bytes, const char* kind) const {
    for (Cell::Access& access : accesses) {
      if ((access.bytes & bytes) == 0) continue;
      if (!follows(access)) report_race("write", kind, access);
      access.bytes &= ~bytes;
    }
  }

  void record(Cell::Access& slot, u16 bytes) const {
    if (slot.thread == id_ && slot.time == now) bytes |= slot.bytes;
    slot = {now, id_, bytes};
  }

  [[noreturn]] void report_race(const char* kind, const char* other_kind,
                                const Cell::Access& other) const {
    fault("a race in shared memory: no barrier orders thread ", thread_.place.thread, "'s ", kind,
          " at offset ", address_ - kSharedBase, " after the ", other_kind, " by thread ",
          other.thread & ~Cell::kWholeWarp);
  }

  [[noreturn]] void report_unfinished(const char* kind, const char* other_kind) const {
    fault("a ", kind, " of shared memory at offset ", address_ - kSharedBase,
          " meets an asynchronous ", other_kind, " that has not been waited for");
  }

  const Thread& thread_;
  u32 address_, bytes_;
  u16 id_;
};

const u8* read_as(const Thread& thread, u32 address, u32 bytes, u32 alignment, u16 flags) {
  const u8* data = unchecked_shared(address, bytes, alignment);
  const Accessor accessor(thread, address, bytes, flags);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    accessor.check_read(cell, bits);
    accessor.record_read(cell, bits);
  });
  for (const auto& [type, state] : thread.block->states) {
    state->on_shared_read(thread.place.thread, address, bytes);
  }
  return data;
}

u8* write_as(const Thread& thread, u32 address, u32 bytes, u32 alignment) {
  u8* data = unchecked_shared(address, bytes, alignment);
  const Accessor accessor(thread, address, bytes);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    accessor.check_write(cell, bits);
    accessor.record_write(cell, bits);
  });
  for (const auto& [type, state] : thread.block->states) {
    state->on_shared_write(thread.place.thread, address, bytes);
  }
  return data;
}

}  // namespace

void release(Clock& clock) {
  clock.join(current->known);
  clock.time[warp_of(*current)] = ++now;
}

void acquire(const Clock& clock) { current->known.join(clock); }

u8* unchecked_shared(u32 address, u32 bytes, u32 alignment) {
  std::vector<u8>& shared = current->block->shared;
  const u32 offset = address - kSharedBase;
  if (u64{offset} + bytes > shared.size()) {
    fault("a shared access is out of bounds: ", bytes, " bytes at offset ",
          static_cast<int>(offset), " of ", shared.size());
  }
  if ((address & (alignment - 1)) != 0) {
    fault("shared offset ", offset, " is not aligned to ", alignment, " bytes");
  }
  return shared.data() + offset;
}

const u8* read_shared(u32 address, u32 bytes, u32 alignment) {
  return read_as(*current, address, bytes, alignment, 0);
}

const u8* read_shared_for_warp(const Thread& lane, u32 address, u32 bytes) {
  return read_as(lane, address, bytes, bytes, Cell::kWholeWarp);
}

u8* write_shared(u32 address, u32 bytes, u32 alignment) {
  return write_as(*current, address, bytes, alignment);
}

u8* write_shared_for_lane(const Thread& lane, u32 address, u32 bytes) {
  return write_as(lane, address, bytes, bytes);
}

void begin_shared_write(u32 address, u32 bytes, u32 alignment) {
  unchecked_shared(address, bytes, alignment);
  const Accessor accessor(*current, address, bytes);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    accessor.check_write(cell, bits);
    cell.bytes_being_written |= bits;
  });
  current->block->unfinished_bytes += bytes;
}

u8* finish_shared_write(u32 address, u32 bytes) {
  u8* data = unchecked_shared(address, bytes, 1);
  const Accessor accessor(*current, address, bytes);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    cell.bytes_being_written &= ~bits;
    accessor.record_write(cell, bits);
  });
  current->block->unfinished_bytes -= bytes;
  return data;
}

const u8* begin_shared_read(u32 address, u32 bytes, u32 alignment) {
  const u8* data = unchecked_shared(address, bytes, alignment);
  const Accessor accessor(*current, address, bytes);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    accessor.check_read(cell, bits);
    cell.bytes_being_read |= bits;
    ++cell.unfinished_reads;
  });
  current->block->unfinished_bytes += bytes;
  return data;
}

void finish_shared_read(u32 address, u32 bytes) {
  unchecked_shared(address, bytes, 1);
  const Accessor accessor(*current, address, bytes, Cell::kWholeWarp);
  accessor.each_cell([&](Cell& cell, u16 bits) {
    if (--cell.unfinished_reads == 0) cell.bytes_being_read = 0;
    accessor.record_read(cell, bits);
  });
  current->block->unfinished_bytes -= bytes;
}

}  // namespace trueattn::emulator
