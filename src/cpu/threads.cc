#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <thread>

#include "base/floating_point_mode.h"

namespace trueattn::cpu {
namespace {

// libgomp's threads do not survive a fork, and a parallel region would wait for them forever.
std::atomic<bool> in_forked_child = false;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

}  // namespace

int thread_count(const Context& context, i64 tasks, double operations) {
  // Roughly what a core does in the time that it takes to wake another.
  constexpr double kOperationsPerThread = 2e5;
  const int allowed = context.threads > 0 ? context.threads : omp_get_max_threads();
  const double worthwhile = lesser(static_cast<double>(tasks), operations / kOperationsPerThread);
  return static_cast<int>(clamped<double>(worthwhile, 1, allowed));
}

Tickets Tickets::for_work(int threads, i64 tasks, double operations) {
  constexpr double kOperationsPerRun = 2e6;
  const double turns =
      clamped<double>(operations / threads / kOperationsPerRun, 1, static_cast<double>(tasks + 1));
  return {threads, tasks, greater<i64>(1, ceil_div(tasks, threads * static_cast<i64>(turns)))};
}

void run_workers(int threads, Subnormals mode, void (*work)(const void*, int, int),
                 const void* state) {
  if (threads == 1 || in_forked_child) {
    const FloatingPointMode scope(mode == Subnormals::kFlush);
    work(state, 0, 1);
    return;
  }
#pragma omp parallel num_threads(threads)
  {
    const FloatingPointMode scope(mode == Subnormals::kFlush);
    work(state, omp_get_thread_num(), omp_get_num_threads());
  }
}

void wait_until_reaches(const std::atomic<int>& counter, int value) {
  constexpr int kSpinsBeforeYield = 2000;
  for (int spins = 0; counter.load(std::memory_order_acquire) < value;) {
    if (spins < kSpinsBeforeYield) {
      ++spins;
    } else {
      std::this_thread::yield();
    }
  }
}

}  // namespace trueattn::cpu
