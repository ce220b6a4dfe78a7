// What a back end is told about where to run, and the carving of the caller's workspace.
#pragma once

#include <cstddef>
#include <cstdint>

#include "formulas/scalar.h"
#include "trueattn/base.h"

namespace trueattn {

struct Context {
  trueattn_device device;
  void* workspace;
  size_t workspace_bytes;
  void* stream;
  int threads;  // 0 for the default.
  bool prepare_only = false;

  // The CPU has nothing to prepare.
  bool has_work() const { return !prepare_only || device.type != TRUEATTN_CPU; }
};

Context read_context(const trueattn_context* context, trueattn_device device);

// Hands out aligned pieces of a workspace. A back end lays its buffers out with one function, run
// once on a counting Workspace for the size and once on the real one.
class Workspace {
 public:
  static constexpr size_t kAlignment = 256;

  // Only counts: every piece is null.
  Workspace() = default;
  // Its pieces may be used once `check_fits` has passed. A call that only prepares gets null ones.
  explicit Workspace(const Context& context);

  template <class T>
  T* take(i64 count) {
    return static_cast<T*>(take_bytes(count, sizeof(T)));
  }

  // What the caller must supply for the pieces so far, at any alignment.
  size_t bytes() const { return used_ == 0 ? 0 : used_ + kAlignment; }

  // Throws if the caller supplied less.
  void check_fits() const;

 private:
  void* take_bytes(i64 count, size_t element_size);

  char* base_ = nullptr;
  size_t supplied_ = 0;
  size_t used_ = 0;
};

}  // namespace trueattn
