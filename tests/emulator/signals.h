// Turns a crash in kernel code into a report.
#pragma once

#include <array>
#include <csignal>

namespace trueattn::emulator {

// While one exists, this thread's crashes go to the handler. If that returns, the process dies.
class SignalTrap {
 public:
  using Handler = void (*)(const char* reason, void* instruction, void* frame);

  explicit SignalTrap(Handler handler);
  ~SignalTrap();
  SignalTrap(const SignalTrap&) = delete;
  SignalTrap& operator=(const SignalTrap&) = delete;

 private:
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGILL, SIGFPE};

  std::array<struct sigaction, kSignals.size()> old_actions_{};
  stack_t old_stack_{};
};

}  // namespace trueattn::emulator
