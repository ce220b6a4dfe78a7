#include "fiber.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>

asm(R"(
  .pushsection .text
  .globl trueattn_switch_stacks
  .hidden trueattn_switch_stacks
  .type trueattn_switch_stacks, @function
trueattn_switch_stacks:
  push %rbp
  push %rbx
  push %r12
  push %r13
  push %r14
  push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15
  pop %r14
  pop %r13
  pop %r12
  pop %rbx
  pop %rbp
  ret
  .popsection
)");

namespace trueattn::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kStackBytes = 65 * kPage;  // The lowest page is a guard.
constexpr int kSavedRegisters = 6;

}  // namespace

Fiber::~Fiber() {
  if (stack_ != nullptr) munmap(stack_, kStackBytes);
}

void Fiber::restart(void (*entry)()) {
  if (stack_ == nullptr) {
    void* memory = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();  // NOLINT(performance-no-int-to-ptr)
    stack_ = static_cast<char*>(memory);
    mprotect(stack_, kPage, PROT_NONE);
  }
  // Lanes run the same code in turn: at equal offsets their frames would share a few cache sets.
  const size_t stagger = reinterpret_cast<uintptr_t>(stack_) / kStackBytes * 448 % kPage;
  void** top = reinterpret_cast<void**>(stack_ + kStackBytes - stagger);
  void** frame = top - 2 - kSavedRegisters;
  std::fill(frame, top, nullptr);
  frame[kSavedRegisters] = reinterpret_cast<void*>(entry);
  stack_pointer_ = frame;
}

std::vector<void*> Fiber::callers(void* frame) const {
  // What a switch pushes first is laid out like a frame: rbp, below the return address.
  if (frame == nullptr) frame = static_cast<void**>(stack_pointer_) + kSavedRegisters - 1;
  std::vector<void*> addresses;
  while (frame > stack_ + kPage && frame < stack_ + kStackBytes - 16 && addresses.size() < 64) {
    addresses.push_back(static_cast<void**>(frame)[1]);
    frame = static_cast<void**>(frame)[0];
  }
  return addresses;
}

}  // namespace trueattn::emulator
