// What the shortcuts ask of PyTorch: whether a call is a plain one, new tensors, and the context.
#pragma once

#include <nanobind/nanobind.h>

#include <span>

#include "call.h"

namespace trueattn::python {

constexpr int kMostAxes = 8;

// `torch/_shortcut.py` says what the members are.
class PlainTensors {
 public:
  enum class Verdict { kDeclined, kPlain, kNeedsGradient };

  explicit PlainTensors(const nb::tuple& members);

  // The first array is not None.
  Verdict judge(std::span<const nb::handle> arrays) const;
  bool is_grad_enabled() const;

  nb::object empty_like(nb::handle x) const { return empty_like_(x); }
  // `x.new_empty(sizes)`, in float32 if `widens`.
  nb::object new_empty(nb::handle x, std::span<const int64_t> sizes, bool widens = false) const;

  Context context_of(nb::handle result, const trueattn_tensor& layout) const;

 private:
  nb::tuple types_, vetoes_, tensor_vetoes_;
  nb::handle is_grad_enabled_, empty_like_, float32_, context_, thread_count_, allocate_on_cpu_;
};

}  // namespace trueattn::python
