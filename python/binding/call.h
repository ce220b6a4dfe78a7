// What every bound call needs: Python arrays as C tensors, the context, and statuses as exceptions.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <forward_list>
#include <vector>

#include "empty_struct.h"
#include "trueattn/functions.h"

namespace trueattn::python {

namespace nb = nanobind;

// Raises ValueError, TypeError, MemoryError or RuntimeError with the library's message.
void raise_on_failure(trueattn_status status);

// Borrows the arrays of one call. They must outlive it, as a bound function's arguments do.
class Tensors {
 public:
  // Takes None (giving null), a PyTorch tensor, or a `trueattn._arguments.Layout`. Raises if a
  // tensor reaches beyond its storage.
  const trueattn_tensor* add(const char* name, nb::handle array);

  // The same for an array that was allocated for this call, whose storage needs no check.
  const trueattn_tensor* add_new(const char* name, nb::handle array);

  // Each reads a scalar of the operand table. Expressions come as four integers each.
  template <class Number>
  void read(nb::handle number, Number& field) {
    field = nb::cast<Number>(number);
  }
  void read(nb::handle integers, trueattn_expressions& field);
  void read(nb::handle reals, trueattn_constants& field);

 private:
  const int64_t* keep(nb::handle integers);
  void read_layout(const char* name, nb::handle layout, trueattn_tensor& tensor);

  // A usual call's tensors fit the array, and so allocate nothing.
  std::array<trueattn_tensor, 16> tensors_;
  size_t count_ = 0;
  std::forward_list<trueattn_tensor> further_tensors_;
  std::forward_list<std::vector<int64_t>> integers_;
  std::vector<trueattn_expression> expressions_;
  std::vector<double> constants_;
};

// Reads the tuple (stream, threads, allocate[, flags]). `allocate(bytes)` returns an array of that
// many bytes on the call's device. Only a CPU call has a thread count.
class Context {
 public:
  explicit Context(const nb::tuple& context);
  Context(int64_t cpu_threads, nb::handle allocate) : allocate_(nb::borrow(allocate)) {
    context_.threads = cpu_threads;
  }

  // `call(context)` returns a status, and runs without the interpreter's lock.
  template <class Call>
  void run(const Call& call) {
    raise_on_failure(run_unlocked(call));
  }

  // First allocates the workspace that `query(context, &bytes)` asks for.
  template <class Query, class Call>
  void run(const Query& query, const Call& call) {
    size_t bytes = 0;
    raise_on_failure(query(&context_, &bytes));
    allocate_workspace(bytes);
    run(call);
  }

  // The same for a call that may be made twice, but false if the query refuses it. A query takes
  // as long as a small call, so the kept workspace is tried first.
  template <class Query, class Call>
  bool run_unless_refused(const Query& query, const Call& call) {
    if (is_on_cpu()) {
      allocate_workspace(kKeptBytes);
      if (run_unlocked(call) == TRUEATTN_OK) return true;
    }
    size_t bytes = 0;
    if (query(&context_, &bytes) != TRUEATTN_OK) return false;
    allocate_workspace(bytes);
    run(call);
    return true;
  }

 private:
  // A CPU call ends before its thread makes the next, so small ones share a block that stays in
  // cache.
  static constexpr size_t kKeptBytes = size_t{4} << 20;

  bool is_on_cpu() const { return context_.threads > 0; }
  void allocate_workspace(size_t bytes);

  template <class Call>
  trueattn_status run_unlocked(const Call& call) {
    const nb::gil_scoped_release unlocked;
    return call(&context_);
  }

  trueattn_context context_ = empty_struct<trueattn_context>();
  nb::object allocate_;
  nb::object workspace_;
};

}  // namespace trueattn::python
