// What the host implementations of instructions are written with. All of it acts for the GPU thread
// that is running; one runs at a time, until it has to wait.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <typeindex>

#include "base/error.h"
#include "instructions.h"

namespace trueattn::emulator {

constexpr int kLanes = 32;
constexpr int kMaxWarps = 32;

// Ends the launch. The report adds the kernel, the block, the thread and its source lines.
[[noreturn]] void abort_launch(const std::string& reason);

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fault(const Parts&... parts) {
  abort_launch(concat(parts...));
}

int architecture();
int block_threads();

// Lets other threads run until `done` holds. `what` names the wait in a report of deadlock.
void wait_until(const char* what, const std::function<bool()>& done);

// Waits until all lanes of the warp have called this with the same `operation`. The last to arrive
// runs it once, on every lane's `operands`.
using WarpOperation = void (*)(std::span<void* const, kLanes> operands);
void across_warp(const char* name, WarpOperation operation, void* operands);

// What is known to have happened: for each warp, the time before which its accesses are ordered.
struct Clock {
  std::array<u32, kMaxWarps> time{};

  void join(const Clock& other) {
    for (int warp = 0; warp < kMaxWarps; ++warp) time[warp] = greater(time[warp], other.time[warp]);
  }
};

// Accesses to shared memory before a release of a clock are ordered before those after its acquire.
// Two accesses that nothing orders, one of them a write, are a fault.
void release(Clock& clock);
void acquire(const Clock& clock);

// Checks bounds and alignment alone.
u8* unchecked_shared(u32 address, u32 bytes, u32 alignment);

// An access that takes time. Until it is finished, a conflicting one by any thread is a fault;
// afterwards it counts as made by the thread that finished it.
void begin_shared_write(u32 address, u32 bytes, u32 alignment);
u8* finish_shared_write(u32 address, u32 bytes);
const u8* begin_shared_read(u32 address, u32 bytes, u32 alignment);
void finish_shared_read(u32 address, u32 bytes);

// State that a family of instructions keeps for each block.
class BlockState {
 public:
  virtual ~BlockState() = default;
  // Runs in the block's last thread, so it may report a fault.
  virtual void on_block_exit() {}
  // A thread's own accesses, as opposed to those that begin and later finish.
  virtual void on_shared_read(int /*thread*/, u32 /*address*/, u32 /*bytes*/) {}
  virtual void on_shared_write(int /*thread*/, u32 /*address*/, u32 /*bytes*/) {}
};

std::unique_ptr<BlockState>& block_state_slot(std::type_index type);

// Made on first use.
template <class State>
State& block_state() {
  std::unique_ptr<BlockState>& slot = block_state_slot(typeid(State));
  if (!slot) slot = std::make_unique<State>();
  return static_cast<State&>(*slot);
}

}  // namespace trueattn::emulator
