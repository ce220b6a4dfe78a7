// The scheduler. A warp runs as far ahead of the others as it can, and so does a block.
#include "launch.h"

#include <algorithm>
#include <bit>
#include <mutex>
#include <utility>

#include "device_memory.h"
#include "global_races.h"
#include "signals.h"
#include "state.h"

namespace trueattn::emulator {

Thread* current = nullptr;
u32 now = 0;

namespace {

// A polling loop may pass barriers, so rounds in which threads run need not be progress.
constexpr int kRoundsUntilDeadlock = 200;

struct Run {
  const Launch* launch = nullptr;
  const HostKernel* kernel = nullptr;
  const void* parameters = nullptr;
  Schedule schedule;
  i64 blocks_started = 0;
  int idle_rounds = 0;
  bool block_yields = false;
  std::optional<std::string> report;
};

Run run;
Fiber scheduler;

// Kept from launch to launch, with their stacks.
std::span<Block> resident_blocks() {
  static auto& blocks = *new std::array<Block, kMultiprocessors>;
  return blocks;
}

i64 grid_blocks() { return i64{run.launch->grid[0]} * run.launch->grid[1] * run.launch->grid[2]; }

std::string describe(const Thread& thread, const std::vector<void*>& callers) {
  const Place& at = thread.place;
  return concat("thread ", at.thread, " of block (", at.block[0], ", ", at.block[1], ", ",
                at.block[2], ")", run.kernel->source_lines(callers));
}

void switch_to_ready_lane(Fiber& from, Warp& warp) {
  const int lane = run.schedule.last_lane_first ? 31 - std::countl_zero(warp.ready)
                                                : std::countr_zero(warp.ready);
  current = &warp.lanes[lane];
  warp.ready &= ~current->lane_bit;
  if (&current->fiber != &from) from.switch_to(current->fiber);
}

void finish_block(Block& block) {
  for (const auto& [type, state] : block.states) state->on_block_exit();
  if (block.unfinished_bytes != 0) {
    fault("the block exits before an asynchronous access to shared memory was waited for");
  }
}

[[noreturn]] void thread_main() {
  run.kernel->run(run.parameters);
  Thread& thread = *current;
  if (!thread.copies.empty()) fault("the thread exits before it has waited for its copies");
  run.idle_rounds = 0;
  thread.warp->exited |= thread.lane_bit;
  if (thread.warp->exited == kAllLanes) {
    --thread.block->live_warps;
    on_warp_exit(*thread.block);
    if (thread.block->live_warps == 0) finish_block(*thread.block);
  }
  suspend();
  __builtin_unreachable();
}

void start_block(Block& block) {
  const std::array<int, 3>& grid = run.launch->grid;
  const i64 order = run.blocks_started++;
  const i64 flat = run.schedule.last_block_first ? grid_blocks() - 1 - order : order;
  Place place{0,
              {static_cast<int>(flat % grid[0]), static_cast<int>(flat / grid[0] % grid[1]),
               static_cast<int>(flat / grid[0] / grid[1])},
              {grid[0], grid[1], grid[2]}};
  block.warp_count = block.live_warps = run.launch->threads / kLanes;
  block.number = flat;
  block.barriers = {};
  // NaN in every float type.
  block.shared.assign(run.launch->shared_bytes, 0xff);
  block.unfinished_bytes = 0;
  block.states.clear();
  Clock start;
  start.time.fill(++now);
  for (Warp& warp : std::span(block.warps).first(block.warp_count)) {
    warp.ready = kAllLanes;
    warp.polling = warp.exited = warp.arrived = 0;
    warp.held = false;
    for (Thread& thread : warp.lanes) {
      thread.fiber.restart(thread_main);
      thread.warp = &warp;
      thread.block = &block;
      thread.lane_bit = 1U << place.thread % kLanes;
      thread.place = place;
      thread.known = start;
      thread.copies.clear();
      thread.polled = nullptr;
      ++place.thread;
    }
  }
}

Warp* runnable_warp(Block& block) {
  for (int i = 0; i < block.warp_count; ++i) {
    Warp& warp = block.warps[run.schedule.last_warp_first ? block.warp_count - 1 - i : i];
    if (warp.ready != 0 && !warp.held) return &warp;
  }
  return nullptr;
}

void run_until_all_wait(Block& block) {
  for (Warp& warp : std::span(block.warps).first(block.warp_count)) {
    warp.ready |= std::exchange(warp.polling, 0);
  }
  run.block_yields = false;
  while (!run.block_yields && !run.report) {
    Warp* warp = runnable_warp(block);
    if (warp == nullptr) break;
    switch_to_ready_lane(scheduler, *warp);
  }
  current = nullptr;
}

// One thread for each place at which some are waiting.
std::string deadlock_report() {
  std::string report =
      concat("deadlock, with ", grid_blocks() - run.blocks_started, " blocks not yet started");
  std::vector<std::vector<void*>> seen;
  for (const Block& block : resident_blocks()) {
    if (block.live_warps == 0) continue;
    for (const Warp& warp : std::span(block.warps).first(block.warp_count)) {
      for (const Thread& thread : warp.lanes) {
        if ((warp.exited & thread.lane_bit) != 0) continue;
        std::vector<void*> callers = thread.fiber.callers();
        if (std::find(seen.begin(), seen.end(), callers) != seen.end()) continue;
        report += concat("\n  waiting for ", thread.waiting_for,
                         warp.exited != 0 ? " (lanes of its warp have exited)" : "", ": ",
                         describe(thread, callers));
        seen.push_back(std::move(callers));
      }
    }
  }
  return report;
}

// The youngest block goes first, so one that should wait for an older one does get there early.
void run_blocks() {
  std::vector<Block*> by_age;
  while (!run.report) {
    std::erase_if(by_age, [](const Block* block) { return block->live_warps == 0; });
    const auto free = std::ranges::find(resident_blocks(), 0, &Block::live_warps);
    if (free != resident_blocks().end() && run.blocks_started < grid_blocks()) {
      start_block(*by_age.emplace_back(&*free));
    }
    if (by_age.empty()) return;
    for (auto block = by_age.rbegin(); block != by_age.rend(); ++block) {
      run_until_all_wait(**block);
      if (run.block_yields) break;
    }
    if (++run.idle_rounds > kRoundsUntilDeadlock) run.report = deadlock_report();
  }
}

[[noreturn]] void end_with(const std::string& reason, const std::vector<void*>& callers) {
  run.report = reason + "\n  in " + describe(*current, callers);
  current->fiber.switch_to(scheduler);
  __builtin_unreachable();
}

void on_signal(const char* reason, void* instruction, void* frame) {
  if (current == nullptr) return;
  std::vector<void*> callers = current->fiber.callers(frame);
  // As a return address would, this points just past the start of the instruction.
  callers.insert(callers.begin(), static_cast<char*>(instruction) + 1);
  end_with(reason, callers);
}

void poll_again(const char* what) {
  current->waiting_for = what;
  current->warp->polling |= current->lane_bit;
  suspend();
}

}  // namespace

void suspend() {
  Warp& warp = *current->warp;
  if (warp.ready != 0 && !warp.held) {
    switch_to_ready_lane(current->fiber, warp);
  } else {
    current->fiber.switch_to(scheduler);
  }
}

void abort_launch(const std::string& reason) {
  end_with(reason, current->fiber.callers(__builtin_frame_address(0)));
}

const Place& place() { return current->place; }
int architecture() { return kGpus[run.launch->device].architecture; }
int block_threads() { return run.launch->threads; }

std::unique_ptr<BlockState>& block_state_slot(std::type_index type) {
  return current->block->states[type];
}

void wait_until(const char* what, const std::function<bool()>& done) {
  if (done()) return;
  do {
    poll_again(what);
  } while (!done());
  run.idle_rounds = 0;
}

int load_acquire(const int* address) {
  check_global(address, sizeof(int), sizeof(int));
  if (current->polled == address && current->polled_value == *address) {
    poll_again("a value in global memory to change");
  }
  if (current->polled != address || current->polled_value != *address) acquire_global(address);
  current->polled = address;
  return current->polled_value = *address;
}

void let_other_blocks_run() {
  run.idle_rounds = 0;
  run.block_yields = true;
  current->warp->ready |= current->lane_bit;
  current->fiber.switch_to(scheduler);
}

std::optional<std::string> run_launch(const Launch& launch, const HostKernel& kernel,
                                      const void* parameters) {
  static std::mutex one_at_a_time;
  const std::lock_guard lock(one_at_a_time);
  const DeviceMemoryInUse memory(launch.device);
  const SignalTrap trap(on_signal);
  run = {};
  run.launch = &launch;
  run.kernel = &kernel;
  run.parameters = parameters;
  run.schedule = controls().schedule;
  now = 0;
  forget_global_writes();
  for (Block& block : resident_blocks()) {
    block.live_warps = 0;
    block.cells.assign(ceil_div(launch.shared_bytes, 16), {});
  }
  run_blocks();
  return run.report ? run.report : memory.stray_write();
}

}  // namespace trueattn::emulator
