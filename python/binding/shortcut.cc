// The whole of an eager forward call in one step, since Python would take longer than a small
// problem's kernel. It declines whatever is unusual or wrong, and leaves that to the front end.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>

#include "bindings.h"
#include "call.h"
#include "formulas/attention/operands.h"
#include "trueattn/attention.h"
#include "trueattn/layers.h"

namespace trueattn::python {
namespace {

using Field = const trueattn_tensor*;
constexpr int kMostAxes = 8;

bool is_true(const nb::object& answer) { return answer.ptr() != Py_False; }

nb::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

// Each of these takes only the exact Python type, and returns whether it did.

bool read_flag(nb::handle given, uint64_t flag, uint64_t& flags) {
  if (given.ptr() == Py_True) flags |= flag;
  return PyBool_Check(given.ptr());
}

bool read_optional(nb::handle given, uint64_t flag, int64_t& field, uint64_t& flags) {
  if (given.is_none()) return true;
  flags |= flag;
  return PyLong_CheckExact(given.ptr()) && nb::try_cast(given, field);
}

bool read_optional(nb::handle given, uint64_t flag, double& field, uint64_t& flags) {
  if (given.is_none()) return true;
  flags |= flag;
  return PyFloat_CheckExact(given.ptr()) && nb::try_cast(given, field);
}

bool read_window(nb::handle given, trueattn_attention_inputs& to) {
  if (given.is_none()) return true;
  if (!PyTuple_CheckExact(given.ptr()) || nb::len(given) != 2) return false;
  const auto sides = nb::borrow<nb::tuple>(given);
  return read_optional(sides[0], TRUEATTN_HAS_WINDOW_LEFT, to.window_left, to.flags) &&
         read_optional(sides[1], TRUEATTN_HAS_WINDOW_RIGHT, to.window_right, to.flags);
}

// `numbers` are the arguments of `read_scalars`.
bool read_scalars(const nb::tuple& numbers, trueattn_attention_inputs& to) {
  uint64_t unused = 0;
  return read_flag(numbers[0], TRUEATTN_CAUSAL, to.flags) && read_window(numbers[1], to) &&
         read_optional(numbers[2], TRUEATTN_HAS_Q_OFFSET, to.q_offset, to.flags) &&
         read_optional(numbers[3], TRUEATTN_HAS_SCALE, to.scale, to.flags) &&
         read_optional(numbers[4], TRUEATTN_HAS_SOFTCAP, to.softcap, to.flags) &&
         !numbers[5].is_none() && read_optional(numbers[5], 0, to.dropout, unused) &&
         to.dropout == 0 && read_flag(numbers[6], TRUEATTN_ROW_INVARIANT, to.flags);
}

// A tensor (..., heads, tokens, size) as (..., tokens, heads, size).
class TokensFirst {
 public:
  bool swap(Field& field) {
    tensor_ = *field;
    const int rank = tensor_.ndim;
    if (tensor_.strides == nullptr) return false;
    std::copy_n(tensor_.shape, rank, shape_.begin());
    std::copy_n(tensor_.strides, rank, strides_.begin());
    std::swap(shape_[rank - 3], shape_[rank - 2]);
    std::swap(strides_[rank - 3], strides_[rank - 2]);
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.data();
    field = &tensor_;
    return true;
  }

 private:
  trueattn_tensor tensor_;
  std::array<int64_t, kMostAxes> shape_, strides_;
};

bool is_row_major(const trueattn_tensor& x) {
  int64_t dense = 1;
  for (int axis = x.ndim - 1; axis >= 0 && x.strides != nullptr; dense *= x.shape[axis--]) {
    if (x.shape[axis] != 1 && x.strides[axis] != dense) return false;
  }
  return true;
}

// `x.new_empty(...)`, with `last` as its last size.
nb::object new_empty(nb::handle x, const trueattn_tensor& layout, int64_t last) {
  static const nb::handle name = interned("new_empty");
  std::array<nb::object, kMostAxes> sizes;
  std::array<PyObject*, kMostAxes + 1> arguments{x.ptr()};
  for (int axis = 0; axis < layout.ndim; ++axis) {
    sizes[axis] = nb::int_(axis + 1 < layout.ndim ? layout.shape[axis] : last);
    arguments[axis + 1] = sizes[axis].ptr();
  }
  PyObject* result =
      PyObject_VectorcallMethod(name.ptr(), arguments.data(), layout.ndim + 1, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

bool has_rank(Field x, int least, int most = kMostAxes) {
  return x != nullptr && x->ndim >= least && x->ndim <= most;
}

// The front end meets the same fault again, and knows which to name first.
template <class Call>
nb::object none_on_error(const Call& call) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return nb::none();
  }
}

// `torch/_shortcut.py` says what the members are.
class Shortcut {
 public:
  explicit Shortcut(const nb::tuple& members)
      : types_(members[0]),
        vetoes_(members[1]),
        tensor_vetoes_(members[2]),
        is_grad_enabled_(members[3]),
        empty_like_(members[4]),
        context_(members[5]) {}

  nb::object attend(const nb::tuple& arrays, const nb::tuple& numbers, bool heads_first) const {
    auto inputs = empty_struct<trueattn_attention_inputs>();
    if (!read_scalars(numbers, inputs) || !are_plain(arrays)) return nb::none();
    Tensors tensors;
    size_t next = 0;
    for_each_input([&](const InputSpec& spec,
                       Field& field) { field = tensors.add(spec.keyword, arrays[next++]); },
                   inputs);
    if (!has_rank(inputs.q, 3) || !has_rank(inputs.k, 3) || !has_rank(inputs.v, 3))
      return nb::none();
    const nb::object out = new_output(arrays[0], *inputs.q, *inputs.v, heads_first);
    if (out.is_none()) return out;
    auto outputs = empty_struct<trueattn_attention_outputs>();
    outputs.out = tensors.add_new("out", out);
    std::array<TokensFirst, 4> swapped;
    if (heads_first && !(swapped[0].swap(inputs.q) && swapped[1].swap(inputs.k) &&
                         swapped[2].swap(inputs.v) && swapped[3].swap(outputs.out))) {
      return nb::none();
    }
    const bool ran = context_of(out).run_unless_refused(
        [&](const trueattn_context* where, size_t* bytes) {
          return trueattn_attention_forward_workspace(&inputs, &outputs, where, bytes);
        },
        [&](const trueattn_context* where) {
          return trueattn_attention_forward(&inputs, &outputs, where);
        });
    return ran ? out : nb::none();
  }

  nb::object linear(const nb::tuple& arrays) const {
    if (!are_plain(arrays)) return nb::none();
    auto call = empty_struct<trueattn_linear_arguments>();
    Tensors tensors;
    call.x = tensors.add("x", arrays[0]);
    call.weight = tensors.add("weight", arrays[1]);
    call.bias = tensors.add("bias", arrays[2]);
    if (!has_rank(call.x, 1) || !has_rank(call.weight, 2, 2)) return nb::none();
    const nb::object y = new_empty(arrays[0], *call.x, call.weight->shape[0]);
    call.y = tensors.add_new("y", y);
    const bool ran = context_of(y).run_unless_refused(
        [&](const trueattn_context* where, size_t* bytes) {
          return trueattn_linear_workspace(&call, TRUEATTN_FORWARD, where, bytes);
        },
        [&](const trueattn_context* where) {
          return trueattn_linear(&call, TRUEATTN_FORWARD, where);
        });
    return ran ? y : nb::none();
  }

 private:
  bool are_plain(const nb::tuple& arrays) const {
    static const nb::handle requires_grad = interned("requires_grad");
    static const nb::handle is_cpu = interned("is_cpu");
    static const nb::handle is_cuda = interned("is_cuda");
    for (const nb::handle veto : vetoes_) {
      if (is_true(veto())) return false;
    }
    for (const nb::handle array : arrays) {
      if (array.is_none()) continue;
      if (!array.type().is(types_[0]) && !array.type().is(types_[1])) return false;
      if (!is_true(nb::getattr(array, is_cpu)) && !is_true(nb::getattr(array, is_cuda)))
        return false;
      if (is_true(nb::getattr(array, requires_grad)) && is_true(is_grad_enabled_())) return false;
      for (const nb::handle veto : tensor_vetoes_) {
        if (is_true(veto(array))) return false;
      }
    }
    return true;
  }

  Context context_of(nb::handle result) const {
    return Context(nb::borrow<nb::tuple>(context_(result)));
  }

  // With `heads_first` it has the query's order of axes in memory, and else it is contiguous.
  nb::object new_output(nb::handle q, const trueattn_tensor& layout, const trueattn_tensor& v,
                        bool heads_first) const {
    const int last = layout.ndim - 1;
    const int64_t v_dim = v.shape[v.ndim - 1];
    const bool is_like_q = v_dim == layout.shape[last];
    if (is_like_q && is_row_major(layout)) return empty_like_(q);
    if (heads_first) {
      const int64_t* const strides = layout.strides;
      const bool is_ordered = is_like_q && strides != nullptr && strides[last] == 1 &&
                              std::count(strides, strides + last, 0) == 0;
      return is_ordered ? empty_like_(q) : nb::none();
    }
    return new_empty(q, layout, v_dim);
  }

  nb::tuple types_, vetoes_, tensor_vetoes_;
  nb::object is_grad_enabled_, empty_like_, context_;
};

}  // namespace

void bind_shortcut(nb::module_& module) {
  module.def("attention_shortcut", [](const nb::tuple& members, const nb::tuple& arrays,
                                      const nb::tuple& numbers, bool heads_first) {
    return none_on_error([&] { return Shortcut(members).attend(arrays, numbers, heads_first); });
  });
  module.def("linear_shortcut", [](const nb::tuple& members, const nb::tuple& arrays) {
    return none_on_error([&] { return Shortcut(members).linear(arrays); });
  });
}

}  // namespace trueattn::python
