// The whole of an eager call in one step, since Python would take longer than a small problem's
// kernel. It declines whatever is unusual or wrong, and leaves that to the front end.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>

#include "bindings.h"
#include "formulas/attention/operands.h"
#include "plain_tensors.h"
#include "trueattn/attention.h"
#include "trueattn/layers.h"

namespace trueattn::python {
namespace {

using Field = const trueattn_tensor*;
using Verdict = PlainTensors::Verdict;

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

// `numbers` are the arguments of `read_scalars`. From this place on they are lists, if any follow.
constexpr size_t kFirstList = 7;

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

// The items of some tuples.
class Arrays {
 public:
  Arrays(std::initializer_list<nb::tuple> tuples) {
    for (const nb::tuple& tuple : tuples) {
      for (const nb::handle item : tuple) items_.at(count_++) = item;
    }
  }

  std::span<const nb::handle> all() const { return {items_.data(), count_}; }
  nb::handle next() { return items_.at(next_++); }

 private:
  std::array<nb::handle, 48> items_;
  size_t count_ = 0, next_ = 0;
};

class Sizes {
 public:
  explicit Sizes(const trueattn_tensor& like) : rank_(like.ndim) {
    std::copy_n(like.shape, rank_, sizes_.begin());
  }

  int64_t& from_end(size_t place) { return sizes_[rank_ - place]; }
  std::span<const int64_t> all() const { return {sizes_.data(), rank_}; }

 private:
  size_t rank_;
  std::array<int64_t, kMostAxes> sizes_;
};

void read_arrays(Arrays& arrays, Tensors& tensors, trueattn_attention_inputs& to) {
  for_each_input([&](const InputSpec& spec,
                     Field& field) { field = tensors.add(spec.keyword, arrays.next()); },
                 to);
}

// With `heads_first` it has the query's order of axes in memory, and else it is contiguous.
nb::object new_output(const PlainTensors& torch, nb::handle q, const trueattn_tensor& layout,
                      const trueattn_tensor& v, bool heads_first) {
  const int last = layout.ndim - 1;
  const int64_t v_dim = v.shape[v.ndim - 1];
  const bool is_like_q = v_dim == layout.shape[last];
  if (is_like_q && is_row_major(layout)) return torch.empty_like(q);
  if (heads_first) {
    const int64_t* const strides = layout.strides;
    const bool is_ordered = is_like_q && strides != nullptr && strides[last] == 1 &&
                            std::count(strides, strides + last, 0) == 0;
    return is_ordered ? torch.empty_like(q) : nb::none();
  }
  Sizes sizes(layout);
  sizes.from_end(1) = v_dim;
  return torch.new_empty(q, sizes.all());
}

nb::object attend(const PlainTensors& torch, const nb::tuple& given, const nb::tuple& numbers,
                  bool heads_first) {
  auto inputs = empty_struct<trueattn_attention_inputs>();
  if (!read_scalars(numbers, inputs)) return nb::none();
  Arrays arrays{given};
  const Verdict verdict = torch.judge(arrays.all());
  const bool saves = verdict == Verdict::kNeedsGradient;
  // A checkpoint expects the same saved tensors by any route, and those are tokens first.
  if (verdict == Verdict::kDeclined || (saves && heads_first)) return nb::none();
  Tensors tensors;
  read_arrays(arrays, tensors, inputs);
  const bool has_functions = numbers.size() > kFirstList;
  if (has_functions) {
    tensors.read(numbers[kFirstList], inputs.expressions);
    tensors.read(numbers[kFirstList + 1], inputs.constants);
  }
  if (!has_rank(inputs.q, 3) || !has_rank(inputs.k, 3) || !has_rank(inputs.v, 3)) return nb::none();
  nb::object out = new_output(torch, given[0], *inputs.q, *inputs.v, heads_first);
  if (out.is_none()) return out;
  auto outputs = empty_struct<trueattn_attention_outputs>();
  outputs.out = tensors.add_new("out", out);
  nb::object residue = nb::none();
  nb::object stats = nb::none();
  if (saves) {
    const bool is_narrow = inputs.q->dtype.bits == 16;
    Sizes sizes(*inputs.q);
    std::swap(sizes.from_end(3), sizes.from_end(2));
    sizes.from_end(1) = 2;
    stats = torch.new_empty(out, sizes.all(), is_narrow);
    if (is_narrow) residue = torch.empty_like(out);
    outputs.row_stats = tensors.add_new("row_stats", stats);
    outputs.out_residue = tensors.add_new("out_residue", residue);
  }
  std::array<TokensFirst, 4> swapped;
  if (heads_first && !(swapped[0].swap(inputs.q) && swapped[1].swap(inputs.k) &&
                       swapped[2].swap(inputs.v) && swapped[3].swap(outputs.out))) {
    return nb::none();
  }
  const bool ran =
      torch.context_of(out, *outputs.out)
          .run_unless_refused(
              [&](const trueattn_context* where, size_t* bytes) {
                return trueattn_attention_forward_workspace(&inputs, &outputs, where, bytes);
              },
              [&](const trueattn_context* where) {
                return trueattn_attention_forward(&inputs, &outputs, where);
              });
  if (!ran) return nb::none();
  if (!saves) return out;
  nb::list scalars;
  size_t next_list = kFirstList;
  for_each_scalar(
      [&]<class Scalar>(const char* /*name*/, Scalar value) {
        if constexpr (std::is_arithmetic_v<Scalar>) {
          scalars.append(value);
        } else {
          scalars.append(has_functions ? nb::object(numbers[next_list++]) : nb::tuple());
        }
      },
      inputs);
  return nb::make_tuple(scalars, out, residue, nb::none(), stats);
}

// `saved` holds the inputs, then out, row_stats and out_residue. `trained` has each input whose
// gradient is wanted, and else None.
nb::object differentiate(const PlainTensors& torch, const nb::tuple& saved,
                         const nb::tuple& scalars, const nb::tuple& cotangents,
                         const nb::list& trained) {
  Arrays arrays{saved, cotangents};
  if (torch.is_grad_enabled() || torch.judge(arrays.all()) != Verdict::kPlain) return nb::none();
  auto inputs = empty_struct<trueattn_attention_inputs>();
  auto outputs = empty_struct<trueattn_attention_outputs>();
  auto gradients = empty_struct<trueattn_attention_gradients>();
  Tensors tensors;
  read_arrays(arrays, tensors, inputs);
  outputs.out = tensors.add("out", arrays.next());
  outputs.row_stats = tensors.add("row_stats", arrays.next());
  outputs.out_residue = tensors.add("out_residue", arrays.next());
  gradients.d_out = tensors.add("d_out", arrays.next());
  gradients.d_lse = tensors.add("d_lse", arrays.next());
  // For these the front end must first make a cotangent, expand shared packs, refuse the pages
  // or, on a GPU, copy the cotangent.
  if (gradients.d_out == nullptr || inputs.q_starts != nullptr || inputs.page_table != nullptr)
    return nb::none();
  if (inputs.q->device.type != TRUEATTN_CPU && !is_row_major(*gradients.d_out)) return nb::none();
  size_t next = 0;
  for_each_scalar([&](const char* /*name*/, auto& field) { tensors.read(scalars[next++], field); },
                  inputs);
  nb::list results;
  for_each_gradient(
      [&](const InputSpec& spec, Field& field) {
        const nb::object input = trained[results.size()];
        const nb::object result = input.is_none() ? input : torch.empty_like(input);
        results.append(result);
        field = tensors.add_new(spec.gradient, result);
      },
      gradients);
  const bool ran =
      torch.context_of(saved[0], *inputs.q)
          .run_unless_refused(
              [&](const trueattn_context* where, size_t* bytes) {
                return trueattn_attention_backward_workspace(&inputs, &outputs, &gradients, where,
                                                             bytes);
              },
              [&](const trueattn_context* where) {
                return trueattn_attention_backward(&inputs, &outputs, &gradients, where);
              });
  return ran ? nb::object(results) : nb::none();
}

nb::object linear(const PlainTensors& torch, const nb::tuple& given) {
  Arrays arrays{given};
  if (torch.judge(arrays.all()) != Verdict::kPlain) return nb::none();
  auto call = empty_struct<trueattn_linear_arguments>();
  Tensors tensors;
  call.x = tensors.add("x", arrays.next());
  call.weight = tensors.add("weight", arrays.next());
  call.bias = tensors.add("bias", arrays.next());
  if (!has_rank(call.x, 1) || !has_rank(call.weight, 2, 2)) return nb::none();
  Sizes sizes(*call.x);
  sizes.from_end(1) = call.weight->shape[0];
  const nb::object y = torch.new_empty(given[0], sizes.all());
  call.y = tensors.add_new("y", y);
  const bool ran =
      torch.context_of(y, *call.y)
          .run_unless_refused(
              [&](const trueattn_context* where, size_t* bytes) {
                return trueattn_linear_workspace(&call, TRUEATTN_FORWARD, where, bytes);
              },
              [&](const trueattn_context* where) {
                return trueattn_linear(&call, TRUEATTN_FORWARD, where);
              });
  return ran ? y : nb::none();
}

}  // namespace

void bind_shortcut(nb::module_& module) {
  using Tuple = const nb::tuple&;
  module.def("attention_shortcut",
             [](Tuple members, Tuple arrays, Tuple numbers, bool heads_first) {
               return none_on_error(
                   [&] { return attend(PlainTensors(members), arrays, numbers, heads_first); });
             });
  module.def("attention_backward_shortcut", [](Tuple members, Tuple saved, Tuple scalars,
                                               Tuple cotangents, const nb::list& trained) {
    return none_on_error(
        [&] { return differentiate(PlainTensors(members), saved, scalars, cotangents, trained); });
  });
  module.def("linear_shortcut", [](Tuple members, Tuple arrays) {
    return none_on_error([&] { return linear(PlainTensors(members), arrays); });
  });
}

}  // namespace trueattn::python
