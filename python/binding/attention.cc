// The attention calls. Their tuples hold the rows of the operand table, in order.
#include "trueattn/attention.h"

#include <nanobind/nanobind.h>

#include <array>

#include "bindings.h"
#include "call.h"
#include "formulas/attention/operands.h"

namespace trueattn::python {
namespace {

// Reads a tuple's items one after the other.
class Items {
 public:
  explicit Items(const nb::tuple& items) : items_(items), count_(items.size()) {}

  nb::handle next() {
    if (next_ == count_) nb::raise("got %zu fields; expected more", count_);
    return items_[next_++];
  }

  void expect_end() const {
    if (next_ != count_) nb::raise("got %zu fields; expected %zu", count_, next_);
  }

 private:
  const nb::tuple& items_;
  size_t count_, next_ = 0;
};

using Field = const trueattn_tensor*;

trueattn_attention_inputs read_inputs(const nb::tuple& arrays, const nb::tuple& scalars,
                                      Tensors& tensors) {
  auto inputs = empty_struct<trueattn_attention_inputs>();
  Items array(arrays);
  for_each_input(
      [&](const InputSpec& spec, Field& field) { field = tensors.add(spec.keyword, array.next()); },
      inputs);
  array.expect_end();
  Items scalar(scalars);
  for_each_scalar([&](const char* /*name*/, auto& field) { tensors.read(scalar.next(), field); },
                  inputs);
  scalar.expect_end();
  return inputs;
}

trueattn_attention_outputs read_outputs(const nb::tuple& arrays, Tensors& tensors, bool are_new) {
  auto outputs = empty_struct<trueattn_attention_outputs>();
  Items array(arrays);
  for_each_output(
      [&](const OutputSpec& spec, Field& field) {
        field = are_new ? tensors.add_new(spec.field, array.next())
                        : tensors.add(spec.field, array.next());
      },
      outputs);
  array.expect_end();
  return outputs;
}

trueattn_attention_gradients read_gradients(const nb::tuple& arrays, Tensors& tensors) {
  auto gradients = empty_struct<trueattn_attention_gradients>();
  Items array(arrays);
  for_each_cotangent(
      [&](const OutputSpec& spec, Field& field) { field = tensors.add(spec.field, array.next()); },
      gradients);
  for_each_gradient([&](const InputSpec& spec,
                        Field& field) { field = tensors.add_new(spec.gradient, array.next()); },
                    gradients);
  array.expect_end();
  return gradients;
}

trueattn_attention_tangents read_tangents(const nb::tuple& arrays, Tensors& tensors) {
  auto tangents = empty_struct<trueattn_attention_tangents>();
  Items array(arrays);
  for_each_row_tangent(
      [&](const OutputSpec& spec, Field& field) { field = tensors.add(spec.field, array.next()); },
      tangents);
  for_each_tangent(
      [&](const InputSpec& spec, Field& field) { field = tensors.add(spec.tangent, array.next()); },
      tangents);
  array.expect_end();
  return tangents;
}

// A tuple of tangents for each of at most kMost directions.
template <size_t kMost>
class Directions {
 public:
  Directions(const nb::tuple& given, Tensors& tensors) : count_(given.size()) {
    for (size_t n = 0; n < count_; ++n)
      tangents_.at(n) = read_tangents(nb::cast<nb::tuple>(given[n]), tensors);
  }

  const trueattn_attention_tangents* operator[](size_t n) const {
    return n < count_ ? &tangents_[n] : nullptr;
  }

 private:
  size_t count_;
  std::array<trueattn_attention_tangents, kMost> tangents_;
};

class Forward {
 public:
  Forward(const nb::tuple& inputs, const nb::tuple& scalars, const nb::tuple& outputs)
      : inputs_(read_inputs(inputs, scalars, tensors_)),
        outputs_(read_outputs(outputs, tensors_, /*are_new=*/true)) {}

  trueattn_status query(const trueattn_context* context, size_t* bytes) const {
    return trueattn_attention_forward_workspace(&inputs_, &outputs_, context, bytes);
  }
  trueattn_status call(const trueattn_context* context) const {
    return trueattn_attention_forward(&inputs_, &outputs_, context);
  }

 private:
  Tensors tensors_;
  trueattn_attention_inputs inputs_;
  trueattn_attention_outputs outputs_;
};

class Tangent {
 public:
  Tangent(const nb::tuple& inputs, const nb::tuple& scalars, const nb::tuple& outputs,
          const nb::tuple& directions, const nb::tuple& results)
      : inputs_(read_inputs(inputs, scalars, tensors_)),
        outputs_(read_outputs(outputs, tensors_, /*are_new=*/false)),
        along_(directions, tensors_),
        results_(read_outputs(results, tensors_, /*are_new=*/true)) {}

  trueattn_status query(const trueattn_context* context, size_t* bytes) const {
    return trueattn_attention_forward_tangent_workspace(&inputs_, &outputs_, along_[0], along_[1],
                                                        &results_, context, bytes);
  }
  trueattn_status call(const trueattn_context* context) const {
    return trueattn_attention_forward_tangent(&inputs_, &outputs_, along_[0], along_[1], &results_,
                                              context);
  }

 private:
  Tensors tensors_;
  trueattn_attention_inputs inputs_;
  trueattn_attention_outputs outputs_;
  Directions<2> along_;
  trueattn_attention_outputs results_;
};

// Given a direction, its tangent.
class Backward {
 public:
  Backward(const nb::tuple& inputs, const nb::tuple& scalars, const nb::tuple& outputs,
           const nb::tuple& gradients, const nb::tuple& directions)
      : inputs_(read_inputs(inputs, scalars, tensors_)),
        outputs_(read_outputs(outputs, tensors_, /*are_new=*/false)),
        gradients_(read_gradients(gradients, tensors_)),
        along_(directions, tensors_) {}

  trueattn_status query(const trueattn_context* context, size_t* bytes) const {
    if (along_[0] != nullptr)
      return trueattn_attention_backward_tangent_workspace(&inputs_, &outputs_, &gradients_,
                                                           along_[0], context, bytes);
    return trueattn_attention_backward_workspace(&inputs_, &outputs_, &gradients_, context, bytes);
  }
  trueattn_status call(const trueattn_context* context) const {
    if (along_[0] != nullptr)
      return trueattn_attention_backward_tangent(&inputs_, &outputs_, &gradients_, along_[0],
                                                 context);
    return trueattn_attention_backward(&inputs_, &outputs_, &gradients_, context);
  }

 private:
  Tensors tensors_;
  trueattn_attention_inputs inputs_;
  trueattn_attention_outputs outputs_;
  trueattn_attention_gradients gradients_;
  Directions<1> along_;
};

template <class Pass>
void run(const Pass& pass, const nb::tuple& context) {
  Context(context).run(
      [&](const trueattn_context* where, size_t* bytes) { return pass.query(where, bytes); },
      [&](const trueattn_context* where) { return pass.call(where); });
}

template <class Pass>
size_t workspace_bytes(const Pass& pass, int64_t threads) {
  auto context = empty_struct<trueattn_context>();
  context.threads = threads;
  size_t bytes = 0;
  raise_on_failure(pass.query(&context, &bytes));
  return bytes;
}

void check(const nb::tuple& arrays, const nb::tuple& scalars) {
  Tensors tensors;
  const trueattn_attention_inputs inputs = read_inputs(arrays, scalars, tensors);
  raise_on_failure(trueattn_attention_check(&inputs));
}

void check_indices(const nb::tuple& arrays, const nb::tuple& scalars) {
  Tensors tensors;
  const trueattn_attention_inputs inputs = read_inputs(arrays, scalars, tensors);
  raise_on_failure(trueattn_attention_check_indices(&inputs));
}

void dropout_words(const nb::tuple& arrays, uint64_t seed, const nb::tuple& origin,
                   int64_t mapped_axes, const nb::tuple& context) {
  Tensors tensors;
  auto arguments = empty_struct<trueattn_dropout_arguments>();
  Items array(arrays);
  arguments.q_words = tensors.add_new("q_words", array.next());
  arguments.kv_words = tensors.add_new("kv_words", array.next());
  arguments.seeds = tensors.add("seed", array.next());
  arguments.origins = tensors.add("dropout_origin", array.next());
  arguments.q_starts = tensors.add("q_starts", array.next());
  arguments.kv_starts = tensors.add("kv_starts", array.next());
  Items first(origin);
  for (int64_t& index : arguments.origin) index = nb::cast<int64_t>(first.next());
  arguments.seed = seed;
  arguments.mapped_axes = mapped_axes;
  Context(context).run(
      [&](const trueattn_context* where) { return trueattn_dropout_words(&arguments, where); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  using Tuple = const nb::tuple&;
  module.def("check_storage",
             [](const char* name, nb::handle tensor) { Tensors().add(name, tensor); });
  module.def("attention_check", check);
  module.def("attention_check_indices", check_indices);
  module.def("attention_forward", [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple context) {
    run(Forward(inputs, scalars, outputs), context);
  });
  module.def("attention_backward", [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple gradients,
                                      Tuple directions, Tuple context) {
    run(Backward(inputs, scalars, outputs, gradients, directions), context);
  });
  module.def("attention_tangent", [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple directions,
                                     Tuple results, Tuple context) {
    run(Tangent(inputs, scalars, outputs, directions, results), context);
  });
  module.def("attention_tangent_workspace", [](Tuple inputs, Tuple scalars, Tuple outputs,
                                               Tuple directions, Tuple results, int64_t threads) {
    return workspace_bytes(Tangent(inputs, scalars, outputs, directions, results), threads);
  });
  module.def("attention_forward_workspace",
             [](Tuple inputs, Tuple scalars, Tuple outputs, int64_t threads) {
               return workspace_bytes(Forward(inputs, scalars, outputs), threads);
             });
  module.def(
      "attention_backward_workspace", [](Tuple inputs, Tuple scalars, Tuple outputs,
                                         Tuple gradients, Tuple directions, int64_t threads) {
        return workspace_bytes(Backward(inputs, scalars, outputs, gradients, directions), threads);
      });
  module.def("dropout_words", dropout_words);
}

}  // namespace trueattn::python
