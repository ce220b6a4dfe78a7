#include "signals.h"

#include <ucontext.h>

#include "formulas/scalar.h"

namespace trueattn::emulator {
namespace {

thread_local SignalTrap::Handler this_threads_handler = nullptr;

const char* reason_for(int signal) {
  switch (signal) {
    case SIGILL:
      return "undefined behaviour: an index past its array, a misaligned pointer, a signed "
             "overflow or a shift out of range";
    case SIGFPE:
      return "an integer division by zero";
    default:
      return "an access through a plain pointer lies outside every allocation";
  }
}

void on_signal(int signal, siginfo_t* /*info*/, void* context) {
  const greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  if (this_threads_handler != nullptr) {
    this_threads_handler(reason_for(signal), bits_as<void*>(registers[REG_RIP]),
                         bits_as<void*>(registers[REG_RBP]));
  }
  std::signal(signal, SIG_DFL);
}

}  // namespace

SignalTrap::SignalTrap(Handler handler) {
  this_threads_handler = handler;
  static std::array<char, 1 << 18> stack_memory;
  const stack_t stack{stack_memory.data(), 0, stack_memory.size()};
  sigaltstack(&stack, &old_stack_);
  struct sigaction action {};
  action.sa_sigaction = on_signal;
  // The handler leaves by switching stacks, so the signal must not stay blocked.
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &old_actions_[i]);
}

SignalTrap::~SignalTrap() {
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &old_actions_[i], nullptr);
  sigaltstack(&old_stack_, nullptr);
  this_threads_handler = nullptr;
}

}  // namespace trueattn::emulator
