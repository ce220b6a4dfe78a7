// Stacks, and a switch between them that saves only what a function call must. x86-64 only.
#pragma once

#include <vector>

namespace trueattn::emulator {

extern "C" void trueattn_switch_stacks(void** save, void* resume);

class Fiber {
 public:
  Fiber() = default;
  ~Fiber();
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // The next switch to this fiber calls `entry`, which must not return. Whatever it was running is
  // abandoned.
  void restart(void (*entry)());

  // Call on the fiber that is running. One that was never restarted stands for the OS thread.
  void switch_to(const Fiber& next) {
    trueattn_switch_stacks(&stack_pointer_, next.stack_pointer_);
  }

  // The return addresses from `frame` outwards, or from where the fiber was suspended.
  std::vector<void*> callers(void* frame = nullptr) const;

 private:
  void* stack_pointer_ = nullptr;
  char* stack_ = nullptr;
};

}  // namespace trueattn::emulator
