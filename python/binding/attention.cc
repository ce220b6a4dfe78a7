// The attention calls. Their tuples hold the fields of the C structs, in order.
#include "trueattn/attention.h"

#include <nanobind/nanobind.h>

#include "bindings.h"
#include "call.h"

namespace trueattn::python {
namespace {

// Reads a tuple's items one after the other.
class Fields {
 public:
  Fields(const nb::tuple& items, size_t expected, Tensors& tensors)
      : items_(items), tensors_(tensors) {
    if (items.size() != expected) nb::raise("got %zu fields; expected %zu", items.size(), expected);
  }

  const trueattn_tensor* tensor(const char* name) { return tensors_.add(name, items_[next_++]); }

  // For a result, which the caller has just allocated.
  const trueattn_tensor* result(const char* name) {
    return tensors_.add_new(name, items_[next_++]);
  }

  template <class Number>
  Number number() {
    return nb::cast<Number>(items_[next_++]);
  }

 private:
  const nb::tuple& items_;
  Tensors& tensors_;
  size_t next_ = 0;
};

trueattn_attention_inputs read_inputs(const nb::tuple& arrays, const nb::tuple& scalars,
                                      Tensors& tensors) {
  Fields array(arrays, 15, tensors);
  Fields scalar(scalars, 7, tensors);
  return {.struct_size = sizeof(trueattn_attention_inputs),
          .q = array.tensor("q"),
          .k = array.tensor("k"),
          .v = array.tensor("v"),
          .bias = array.tensor("bias"),
          .mask = array.tensor("mask"),
          .q_offsets = array.tensor("q_offset"),
          .q_positions = array.tensor("q_positions"),
          .q_lengths = array.tensor("q_lengths"),
          .kv_lengths = array.tensor("kv_lengths"),
          .q_segment_ids = array.tensor("q_segment_ids"),
          .kv_segment_ids = array.tensor("kv_segment_ids"),
          .alibi_slopes = array.tensor("alibi_slopes"),
          .sinks = array.tensor("sinks"),
          .q_dropout_words = array.tensor("q_dropout_words"),
          .kv_dropout_words = array.tensor("kv_dropout_words"),
          .flags = scalar.number<uint64_t>(),
          .q_offset = scalar.number<int64_t>(),
          .window_left = scalar.number<int64_t>(),
          .window_right = scalar.number<int64_t>(),
          .scale = scalar.number<double>(),
          .softcap = scalar.number<double>(),
          .dropout = scalar.number<double>()};
}

trueattn_attention_outputs read_outputs(const nb::tuple& arrays, Tensors& tensors, bool are_new) {
  Fields array(arrays, 4, tensors);
  const auto read = [&](const char* name) {
    return are_new ? array.result(name) : array.tensor(name);
  };
  return {sizeof(trueattn_attention_outputs), read("out"), read("out_residue"), read("lse"),
          read("row_stats")};
}

trueattn_attention_gradients read_gradients(const nb::tuple& arrays, Tensors& tensors) {
  Fields array(arrays, 7, tensors);
  return {sizeof(trueattn_attention_gradients),
          array.tensor("d_out"),
          array.tensor("d_lse"),
          array.result("d_q"),
          array.result("d_k"),
          array.result("d_v"),
          array.result("d_bias"),
          array.result("d_sinks")};
}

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

class Backward {
 public:
  Backward(const nb::tuple& inputs, const nb::tuple& scalars, const nb::tuple& outputs,
           const nb::tuple& gradients)
      : inputs_(read_inputs(inputs, scalars, tensors_)),
        outputs_(read_outputs(outputs, tensors_, /*are_new=*/false)),
        gradients_(read_gradients(gradients, tensors_)) {}

  trueattn_status query(const trueattn_context* context, size_t* bytes) const {
    return trueattn_attention_backward_workspace(&inputs_, &outputs_, &gradients_, context, bytes);
  }
  trueattn_status call(const trueattn_context* context) const {
    return trueattn_attention_backward(&inputs_, &outputs_, &gradients_, context);
  }

 private:
  Tensors tensors_;
  trueattn_attention_inputs inputs_;
  trueattn_attention_outputs outputs_;
  trueattn_attention_gradients gradients_;
};

template <class Pass>
void run(const Pass& pass, const nb::tuple& context) {
  Context(context).run(
      [&](const trueattn_context* where, size_t* bytes) { return pass.query(where, bytes); },
      [&](const trueattn_context* where) { return pass.call(where); });
}

template <class Pass>
size_t workspace_bytes(const Pass& pass, int64_t threads) {
  trueattn_context context{};
  context.struct_size = sizeof(context);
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

void dropout_words(const nb::tuple& arrays, uint64_t seed, const nb::tuple& origin,
                   int64_t mapped_axes, const nb::tuple& context) {
  Tensors tensors;
  Fields array(arrays, 4, tensors);
  Fields first(origin, 4, tensors);
  const trueattn_dropout_arguments arguments{
      .struct_size = sizeof(trueattn_dropout_arguments),
      .q_words = array.result("q_words"),
      .kv_words = array.result("kv_words"),
      .seeds = array.tensor("seed"),
      .origins = array.tensor("dropout_origin"),
      .seed = seed,
      .origin = {first.number<int64_t>(), first.number<int64_t>(), first.number<int64_t>(),
                 first.number<int64_t>()},
      .mapped_axes = mapped_axes};
  Context(context).run(
      [&](const trueattn_context* where) { return trueattn_dropout_words(&arguments, where); });
}

}  // namespace

void bind_attention(nb::module_& module) {
  using Tuple = const nb::tuple&;
  module.def("check_storage",
             [](const char* name, nb::handle tensor) { Tensors().add(name, tensor); });
  module.def("attention_check", check);
  module.def("attention_forward", [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple context) {
    run(Forward(inputs, scalars, outputs), context);
  });
  module.def("attention_backward",
             [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple gradients, Tuple context) {
               run(Backward(inputs, scalars, outputs, gradients), context);
             });
  module.def("attention_forward_workspace",
             [](Tuple inputs, Tuple scalars, Tuple outputs, int64_t threads) {
               return workspace_bytes(Forward(inputs, scalars, outputs), threads);
             });
  module.def("attention_backward_workspace",
             [](Tuple inputs, Tuple scalars, Tuple outputs, Tuple gradients, int64_t threads) {
               return workspace_bytes(Backward(inputs, scalars, outputs, gradients), threads);
             });
  module.def("dropout_words", dropout_words);
}

}  // namespace trueattn::python
