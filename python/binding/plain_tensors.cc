#include "plain_tensors.h"

#include <array>

namespace trueattn::python {
namespace {

bool is_true(const nb::object& answer) { return answer.ptr() != Py_False; }

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

}  // namespace

PlainTensors::PlainTensors(const nb::tuple& members)
    : types_(members[0]),
      vetoes_(members[1]),
      tensor_vetoes_(members[2]),
      is_grad_enabled_(members[3]),
      empty_like_(members[4]),
      float32_(members[5]),
      context_(members[6]),
      thread_count_(members[7]),
      allocate_on_cpu_(members[8]) {}

bool PlainTensors::is_grad_enabled() const { return is_true(is_grad_enabled_()); }

PlainTensors::Verdict PlainTensors::judge(std::span<const nb::handle> arrays) const {
  static const nb::handle requires_grad = interned("requires_grad");
  static const nb::handle is_cpu = interned("is_cpu");
  static const nb::handle is_cuda = interned("is_cuda");
  for (const nb::handle veto : vetoes_) {
    if (is_true(veto())) return Verdict::kDeclined;
  }
  const bool records = is_grad_enabled();
  Verdict verdict = Verdict::kPlain;
  for (const nb::handle array : arrays) {
    if (array.is_none()) continue;
    if (!array.type().is(types_[0]) && !array.type().is(types_[1])) return Verdict::kDeclined;
    for (const nb::handle veto : tensor_vetoes_) {
      if (is_true(veto(array))) return Verdict::kDeclined;
    }
    if (records && is_true(nb::getattr(array, requires_grad))) verdict = Verdict::kNeedsGradient;
  }
  // The core sees to it that the others are on the same device.
  const bool is_served =
      is_true(nb::getattr(arrays[0], is_cpu)) || is_true(nb::getattr(arrays[0], is_cuda));
  return is_served ? verdict : Verdict::kDeclined;
}

nb::object PlainTensors::new_empty(nb::handle x, std::span<const int64_t> sizes,
                                   bool widens) const {
  static const nb::handle name = interned("new_empty");
  static const nb::handle keywords = nb::make_tuple(interned("dtype")).release();
  std::array<nb::object, kMostAxes> numbers;
  std::array<PyObject*, kMostAxes + 2> arguments{x.ptr()};
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    numbers[axis] = nb::int_(sizes[axis]);
    arguments[axis + 1] = numbers[axis].ptr();
  }
  arguments[sizes.size() + 1] = float32_.ptr();
  PyObject* result = PyObject_VectorcallMethod(name.ptr(), arguments.data(), sizes.size() + 1,
                                               widens ? keywords.ptr() : nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

Context PlainTensors::context_of(nb::handle result, const trueattn_tensor& layout) const {
  if (layout.device.type != TRUEATTN_CPU) return Context(nb::borrow<nb::tuple>(context_(result)));
  return {nb::cast<int64_t>(thread_count_()), allocate_on_cpu_};
}

}  // namespace trueattn::python
