#include "base/context.h"

#include "base/arguments.h"
#include "base/error.h"

namespace trueattn {

Context read_context(const trueattn_context* context, trueattn_device device) {
  if (context == nullptr) return {device, nullptr, 0, nullptr, 0};
  const trueattn_context given = read_struct("context", context);
  if (given.threads < 0) {
    fail_value("threads is ", given.threads, "; expected a count, or 0 for the default");
  }
  if ((given.flags & ~u64{TRUEATTN_PREPARE_ONLY}) != 0) {
    fail_value("context.flags is ", given.flags, "; expected 0 or TRUEATTN_PREPARE_ONLY");
  }
  constexpr i64 kMaxThreads = 1024;
  return {device,
          given.workspace,
          given.workspace == nullptr ? 0 : given.workspace_bytes,
          given.stream,
          static_cast<int>(lesser<i64>(given.threads, kMaxThreads)),
          given.flags != 0};
}

Workspace::Workspace(const Context& context)
    : base_(context.prepare_only ? nullptr : static_cast<char*>(context.workspace)),
      supplied_(context.prepare_only ? SIZE_MAX : context.workspace_bytes) {}

void Workspace::check_fits() const {
  if (supplied_ >= bytes()) return;
  fail_value("workspace has ", supplied_, " bytes; expected at least ", bytes(),
             ", as the workspace query says");
}

void* Workspace::take_bytes(i64 count, size_t element_size) {
  constexpr size_t kMaxBytes = size_t{1} << 62;
  const size_t start = used_;
  size_t size = 0;
  if (count < 0 || __builtin_mul_overflow(count, element_size, &size) || size > kMaxBytes - used_) {
    fail(TRUEATTN_OUT_OF_MEMORY, "the workspace would pass 2^62 bytes; expected a smaller problem");
  }
  used_ += (size + kAlignment - 1) / kAlignment * kAlignment;
  if (base_ == nullptr || bytes() > supplied_) return nullptr;
  return base_ + (-reinterpret_cast<uintptr_t>(base_) % kAlignment) + start;
}

}  // namespace trueattn
