// The C functions of attention: validate, then hand over to the device's back end.
#include <optional>

#include "attention/backend.h"
#include "attention/indices.h"
#include "attention/validate.h"
#include "base/error.h"
#include "cuda/plans/attention/backend.h"
#include "trueattn/attention.h"

namespace trueattn {
namespace {

using Data = TensorReader::Data;

const AttentionBackend& backend_of(trueattn_device device) {
  if (device.type == TRUEATTN_CUDA) return cuda::attention_backend();
  return cpu::attention_backend();
}

template <class T>
T& result_slot(const char* name, T* pointer) {
  if (pointer == nullptr) fail_value(name, " is NULL; expected a place for the answer");
  return *pointer;
}

// The backward pass, or its tangent.
class BackwardCall {
 public:
  BackwardCall(const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
               const trueattn_attention_gradients* gradients, Data data)
      : call_(inputs, data),
        saved_(call_.saved_outputs(outputs)),
        wanted_(call_.gradients(gradients)) {}

  BackwardCall& along(const trueattn_attention_tangents* tangents) {
    direction_ = call_.tangents(tangents, AttentionValidator::Moved::kOutputs);
    return *this;
  }

  size_t workspace_bytes(const trueattn_context* context) const {
    return backend_of(call_.device())
        .backward_workspace(call_.problem(), saved_, derivatives(),
                            read_context(context, call_.device()));
  }

  void run(const trueattn_context* context) const {
    const Context where = read_context(context, call_.device());
    if (!where.has_work()) return;
    count_call(backend_of(call_.device()).backward(call_.problem(), saved_, derivatives(), where),
               where);
  }

 private:
  Derivatives derivatives() const {
    return direction_ ? Derivatives{&wanted_, {&*direction_, 1}} : Derivatives{&wanted_};
  }

  AttentionValidator call_;
  Outputs saved_;
  Gradients wanted_;
  std::optional<Tangents> direction_;
};

class TangentCall {
 public:
  TangentCall(const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
              const trueattn_attention_tangents* first, const trueattn_attention_tangents* second,
              const trueattn_attention_outputs* results, Data data)
      : call_(inputs, data),
        saved_(call_.saved_outputs(outputs)),
        results_(call_.outputs_to_write(results)),
        order_(second == nullptr ? 1 : 2) {
    if (results_.row_stats.present) fail_value("results has row_stats; expected none in a tangent");
    using Moved = AttentionValidator::Moved;
    directions_[0] = call_.tangents(first, second == nullptr ? Moved::kNothing : Moved::kLse);
    if (second != nullptr) directions_[1] = call_.tangents(second, Moved::kLse);
  }

  size_t workspace_bytes(const trueattn_context* context) const {
    return backend_of(call_.device())
        .tangent_workspace(call_.problem(), derivatives(), read_context(context, call_.device()));
  }

  void run(const trueattn_context* context) const {
    const Context where = read_context(context, call_.device());
    if (!where.has_work()) return;
    count_call(
        backend_of(call_.device()).tangent(call_.problem(), saved_, derivatives(), results_, where),
        where);
  }

 private:
  Derivatives derivatives() const { return {nullptr, {directions_.data(), order_}}; }

  AttentionValidator call_;
  Outputs saved_, results_;
  std::array<Tangents, kMaxDirections> directions_{};
  size_t order_;
};

}  // namespace
}  // namespace trueattn

using namespace trueattn;  // NOLINT(google-build-using-namespace): C functions live outside it.

trueattn_status trueattn_describe_device(trueattn_device device, const char** description) {
  return guarded([&] {
    thread_local std::string text;
    check_device_is_known("device", device);
    text = backend_of(device).describe(device.id);
    result_slot("description", description) = text.c_str();
  });
}

trueattn_status trueattn_attention_check(const trueattn_attention_inputs* inputs) {
  return guarded([&] { const AttentionValidator call(inputs, Data::kIgnored); });
}

trueattn_status trueattn_attention_check_indices(const trueattn_attention_inputs* inputs) {
  return guarded([&] {
    const AttentionValidator call(inputs, Data::kIfGiven);
    if (call.device().type != TRUEATTN_CPU) fail_value("q is on a GPU; expected the CPU");
    check_indices(call.problem());
  });
}

trueattn_status trueattn_attention_forward_workspace(const trueattn_attention_inputs* inputs,
                                                     const trueattn_attention_outputs* outputs,
                                                     const trueattn_context* context,
                                                     size_t* bytes) {
  return guarded([&] {
    const AttentionValidator call(inputs, Data::kIgnored);
    const Outputs written = call.outputs_to_write(outputs);
    const Context where = read_context(context, call.device());
    result_slot("bytes", bytes) =
        backend_of(call.device()).forward_workspace(call.problem(), written, where);
  });
}

trueattn_status trueattn_attention_forward(const trueattn_attention_inputs* inputs,
                                           const trueattn_attention_outputs* outputs,
                                           const trueattn_context* context) {
  return guarded([&] {
    const AttentionValidator call(inputs, data_needed_in(context));
    const Outputs written = call.outputs_to_write(outputs);
    const Context where = read_context(context, call.device());
    if (!where.has_work()) return;
    count_call(backend_of(call.device()).forward(call.problem(), written, where), where);
  });
}

trueattn_status trueattn_attention_backward_workspace(const trueattn_attention_inputs* inputs,
                                                      const trueattn_attention_outputs* outputs,
                                                      const trueattn_attention_gradients* gradients,
                                                      const trueattn_context* context,
                                                      size_t* bytes) {
  return guarded([&] {
    result_slot("bytes", bytes) =
        BackwardCall(inputs, outputs, gradients, Data::kIgnored).workspace_bytes(context);
  });
}

trueattn_status trueattn_attention_backward(const trueattn_attention_inputs* inputs,
                                            const trueattn_attention_outputs* outputs,
                                            const trueattn_attention_gradients* gradients,
                                            const trueattn_context* context) {
  return guarded(
      [&] { BackwardCall(inputs, outputs, gradients, data_needed_in(context)).run(context); });
}

trueattn_status trueattn_attention_forward_tangent_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_tangents* tangents, const trueattn_attention_tangents* second,
    const trueattn_attention_outputs* results, const trueattn_context* context, size_t* bytes) {
  return guarded([&] {
    result_slot("bytes", bytes) =
        TangentCall(inputs, outputs, tangents, second, results, Data::kIgnored)
            .workspace_bytes(context);
  });
}

trueattn_status trueattn_attention_forward_tangent(const trueattn_attention_inputs* inputs,
                                                   const trueattn_attention_outputs* outputs,
                                                   const trueattn_attention_tangents* tangents,
                                                   const trueattn_attention_tangents* second,
                                                   const trueattn_attention_outputs* results,
                                                   const trueattn_context* context) {
  return guarded([&] {
    TangentCall(inputs, outputs, tangents, second, results, data_needed_in(context)).run(context);
  });
}

trueattn_status trueattn_attention_backward_tangent_workspace(
    const trueattn_attention_inputs* inputs, const trueattn_attention_outputs* outputs,
    const trueattn_attention_gradients* gradients, const trueattn_attention_tangents* tangents,
    const trueattn_context* context, size_t* bytes) {
  return guarded([&] {
    result_slot("bytes", bytes) = BackwardCall(inputs, outputs, gradients, Data::kIgnored)
                                      .along(tangents)
                                      .workspace_bytes(context);
  });
}

trueattn_status trueattn_attention_backward_tangent(const trueattn_attention_inputs* inputs,
                                                    const trueattn_attention_outputs* outputs,
                                                    const trueattn_attention_gradients* gradients,
                                                    const trueattn_attention_tangents* tangents,
                                                    const trueattn_context* context) {
  return guarded([&] {
    BackwardCall(inputs, outputs, gradients, data_needed_in(context)).along(tangents).run(context);
  });
}

trueattn_status trueattn_dropout_words(const trueattn_dropout_arguments* arguments,
                                       const trueattn_context* context) {
  return guarded([&] {
    TensorReader tensors(data_needed_in(context));
    const DropoutProblem problem = validate_dropout(arguments, tensors);
    const Context where = read_context(context, tensors.device());
    if (where.has_work()) backend_of(tensors.device()).dropout_words(problem, where);
  });
}
