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

// Calls work(state, worker, workers). OpenMP may grant fewer workers than `threads`.
void run_workers(int threads, Subnormals mode, void (*work)(const void*, int, int),
                 const void* state);

// How tasks are handed out: in order, a run of them at a time.
struct Tickets {
  int threads = 1;
  i64 tasks = 0, run = 1;

  // Short tasks go in runs, so that neighbouring ones do not pass cache lines between cores.
  static Tickets for_work(int threads, i64 tasks, double operations);

  // The task that this one's thread takes next if the threads take turns. It may not exist.
  i64 likely_after(i64 task) const {
    return task + 1 + ((task + 1) % run == 0 ? (threads - 1) * run : 0);
  }
};

// Calls task(index, worker) for every index, with worker < threads. A task may wait for one with a
// lower index, and must not throw.
template <class Task>
void parallel_for(const Tickets& tickets, Subnormals mode, const Task& task) {
  const i64 runs = ceil_div(tickets.tasks, tickets.run);
  std::atomic<i64> taken = 0;
  // Each worker's first run is fixed, so a repeated small call finds its data in the same cache.
  const auto work = [&, runs, tickets](int worker, int workers) {
    for (i64 run = worker; run < runs;) {
      const i64 end = lesser((run + 1) * tickets.run, tickets.tasks);
      for (i64 index = run * tickets.run; index < end; ++index) task(index, worker);
      run = runs <= workers ? runs : workers + taken.fetch_add(1, std::memory_order_relaxed);
    }
  };
  run_workers(
      static_cast<int>(clamped<i64>(runs, 1, tickets.threads)), mode,
      [](const void* state, int worker, int workers) {
        (*static_cast<decltype(&work)>(state))(worker, workers);
      },
      &work);
}

template <class Task>
void parallel_for(int threads, Subnormals mode, i64 count, const Task& task) {
  parallel_for(Tickets{threads, count}, mode, task);
}

// Returns once another task has raised `counter` to `value` or beyond, and its writes are visible.
void wait_until_reaches(const std::atomic<int>& counter, int value);

}  // namespace trueattn::cpu
