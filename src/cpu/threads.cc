#include "cpu/threads.h"

#include <omp.h>
#include <pthread.h>

#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#elif !defined(__aarch64__)
#error "trueattn needs an x86-64 or AArch64 processor"
#endif

namespace trueattn::cpu {
namespace {

// libgomp's threads do not survive a fork, and a parallel region would wait for them forever.
std::atomic<bool> in_forked_child = false;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; });

// Rounds to nearest and masks all traps while it lives.
class FloatingPointMode {
 public:
  explicit FloatingPointMode(Subnormals mode) : saved_(read()) {
    write(mode == Subnormals::kFlush ? kDefault | kFlush : kDefault);
  }
  FloatingPointMode(const FloatingPointMode&) = delete;
  FloatingPointMode& operator=(const FloatingPointMode&) = delete;
  ~FloatingPointMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr u64 kDefault = 0x1f80;
  static constexpr u64 kFlush = 0x8040;
  static u64 read() { return _mm_getcsr(); }
  static void write(u64 control) { _mm_setcsr(static_cast<u32>(control)); }
#else
  static constexpr u64 kDefault = 0;
  static constexpr u64 kFlush = 1 << 24;
  static u64 read() {
    u64 control = 0;
    asm volatile("mrs %0, fpcr" : "=r"(control));
    return control;
  }
  static void write(u64 control) { asm volatile("msr fpcr, %0" : : "r"(control)); }
#endif

  u64 saved_;
};

}  // namespace

int thread_count(const Context& context, i64 tasks, double operations) {
  // Roughly what a core does in the time that it takes to wake another.
  constexpr double kOperationsPerThread = 2e5;
  const int allowed = context.threads > 0 ? context.threads : omp_get_max_threads();
  const double worthwhile = lesser(static_cast<double>(tasks), operations / kOperationsPerThread);
  return static_cast<int>(clamped<double>(worthwhile, 1, allowed));
}

void run_workers(int threads, Subnormals mode, void (*work)(const void*, int), const void* state) {
  if (threads == 1 || in_forked_child) {
    const FloatingPointMode scope(mode);
    work(state, 0);
    return;
  }
#pragma omp parallel num_threads(threads)
  {
    const FloatingPointMode scope(mode);
    work(state, omp_get_thread_num());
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
