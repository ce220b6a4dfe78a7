// The layers' calls. Their keywords are the fields of the C structs; one left out is zero.
#include "trueattn/layers.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include <optional>

#include "bindings.h"
#include "call.h"

namespace trueattn::python {
namespace {

class Keywords {
 public:
  explicit Keywords(const nb::kwargs& given) : given_(given) {}

  void read(const char* name, const trueattn_tensor*& field) {
    if (const nb::handle value = find(name)) field = tensors_.add(name, value);
  }

  template <class Number>
  void read(const char* name, Number& field) {
    if (const nb::handle value = find(name)) field = nb::cast<Number>(value);
  }

  template <size_t kCount>
  void read(const char* name, int64_t (&field)[kCount]) {  // NOLINT(*-avoid-c-arrays)
    const nb::handle values = find(name);
    for (size_t i = 0; values && i < nb::len(values) && i < kCount; ++i) {
      field[i] = nb::cast<int64_t>(values[i]);
    }
  }

  void expect_all_read() const {
    if (found_ != given_.size()) throw nb::type_error("a keyword is no field of this layer");
  }

 private:
  nb::handle find(const char* name) {
    PyObject* value = PyDict_GetItemString(given_.ptr(), name);
    found_ += value != nullptr ? 1 : 0;
    return value;
  }

  const nb::kwargs& given_;
  Tensors tensors_;
  size_t found_ = 0;
};

#define TRUEATTN_READ(field) from.read(#field, to.field)

template <class Arguments>
void read_values_and_gradients(Keywords& from, Arguments& to) {
  TRUEATTN_READ(x), TRUEATTN_READ(y), TRUEATTN_READ(d_y), TRUEATTN_READ(d_x);
}

void read_fields(Keywords& from, trueattn_softmax_arguments& to) {
  read_values_and_gradients(from, to);
  TRUEATTN_READ(axes), TRUEATTN_READ(flags);
}

void read_fields(Keywords& from, trueattn_cross_entropy_arguments& to) {
  TRUEATTN_READ(logits), TRUEATTN_READ(indices), TRUEATTN_READ(targets);
  TRUEATTN_READ(class_weights), TRUEATTN_READ(loss), TRUEATTN_READ(row_stats);
  TRUEATTN_READ(d_loss), TRUEATTN_READ(d_logits), TRUEATTN_READ(d_targets);
  TRUEATTN_READ(axes), TRUEATTN_READ(flags), TRUEATTN_READ(reduction);
  TRUEATTN_READ(ignore_index), TRUEATTN_READ(label_smoothing);
}

void read_fields(Keywords& from, trueattn_activation_arguments& to) {
  read_values_and_gradients(from, to);
  TRUEATTN_READ(kind), TRUEATTN_READ(alpha);
}

void read_fields(Keywords& from, trueattn_pool_arguments& to) {
  read_values_and_gradients(from, to);
  TRUEATTN_READ(indices), TRUEATTN_READ(kind), TRUEATTN_READ(flags), TRUEATTN_READ(rank);
  TRUEATTN_READ(window), TRUEATTN_READ(stride), TRUEATTN_READ(dilation);
  TRUEATTN_READ(padding_before), TRUEATTN_READ(padding_after), TRUEATTN_READ(divisor);
}

void read_fields(Keywords& from, trueattn_norm_arguments& to) {
  read_values_and_gradients(from, to);
  TRUEATTN_READ(weight), TRUEATTN_READ(bias), TRUEATTN_READ(d_weight), TRUEATTN_READ(d_bias);
  TRUEATTN_READ(running_mean), TRUEATTN_READ(running_variance), TRUEATTN_READ(row_stats);
  TRUEATTN_READ(kind), TRUEATTN_READ(axes), TRUEATTN_READ(flags);
  TRUEATTN_READ(epsilon), TRUEATTN_READ(momentum);
}

void read_fields(Keywords& from, trueattn_linear_arguments& to) {
  read_values_and_gradients(from, to);
  TRUEATTN_READ(weight), TRUEATTN_READ(bias), TRUEATTN_READ(d_weight), TRUEATTN_READ(d_bias);
}

#undef TRUEATTN_READ

// Without a context, only checks the arguments.
template <class Arguments, auto kQuery, auto kCall>
void run_layer(bool backward, const std::optional<nb::tuple>& context, const nb::kwargs& fields) {
  Keywords keywords(fields);
  auto arguments = empty_struct<Arguments>();
  read_fields(keywords, arguments);
  keywords.expect_all_read();
  const trueattn_pass pass = backward ? TRUEATTN_BACKWARD : TRUEATTN_FORWARD;
  if (!context) {
    size_t bytes = 0;
    return raise_on_failure(kQuery(&arguments, pass, nullptr, &bytes));
  }
  Context(*context).run(
      [&](const trueattn_context* c, size_t* bytes) { return kQuery(&arguments, pass, c, bytes); },
      [&](const trueattn_context* c) { return kCall(&arguments, pass, c); });
}

}  // namespace

void bind_layers(nb::module_& module) {
#define TRUEATTN_BIND(layer) \
  module.def(                \
      #layer,                \
      run_layer<trueattn_##layer##_arguments, trueattn_##layer##_workspace, trueattn_##layer>)
  TRUEATTN_BIND(softmax);
  TRUEATTN_BIND(cross_entropy);
  TRUEATTN_BIND(activation);
  TRUEATTN_BIND(pool);
  TRUEATTN_BIND(norm);
  TRUEATTN_BIND(linear);
#undef TRUEATTN_BIND
}

}  // namespace trueattn::python
