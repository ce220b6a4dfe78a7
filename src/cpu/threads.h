// Runs work on OpenMP's threads, which PyTorch shares, in a known floating-point mode.
#pragma once

#include <atomic>

#include "base/context.h"
#include "formulas/scalar.h"

namespace trueattn::cpu {

// The threads worth using for `tasks` tasks of about `operations` arithmetic operations in all. It
// depends on nothing but its arguments and OpenMP's default, so a workspace may be sized by it.
int thread_count(const Context& context, i64 tasks, double operations);

// Callers' threads differ in this (XLA's flush, most do not), so every worker sets it.
enum class Subnormals { kKeep, kFlush };

void run_workers(int threads, Subnormals mode, void (*work)(const void*, int), const void* state);

// Calls task(index, worker) for every index below `count`, with worker < threads. Indices are
// handed out in order, so a task may wait for one with a lower index. A task must not throw.
template <class Task>
void parallel_for(int threads, Subnormals mode, i64 count, const Task& task) {
  std::atomic<i64> next_ticket = 0;
  const auto work = [&](int worker) {
    for (i64 index = 0; (index = next_ticket.fetch_add(1, std::memory_order_relaxed)) < count;) {
      task(index, worker);
    }
  };
  run_workers(
      static_cast<int>(clamped<i64>(count, 1, threads)), mode,
      [](const void* state, int worker) { (*static_cast<decltype(&work)>(state))(worker); }, &work);
}

// Returns once another task has raised `counter` to `value` or beyond, and its writes are visible.
void wait_until_reaches(const std::atomic<int>& counter, int value);

}  // namespace trueattn::cpu
