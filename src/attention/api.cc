// The C functions of attention: validate, then hand over to the device's back end.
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
    const AttentionValidator call(inputs, Data::kIgnored);
    const Outputs saved = call.saved_outputs(outputs);
    const Gradients wanted = call.gradients(gradients);
    const Context where = read_context(context, call.device());
    result_slot("bytes", bytes) =
        backend_of(call.device()).backward_workspace(call.problem(), saved, wanted, where);
  });
}

trueattn_status trueattn_attention_backward(const trueattn_attention_inputs* inputs,
                                            const trueattn_attention_outputs* outputs,
                                            const trueattn_attention_gradients* gradients,
                                            const trueattn_context* context) {
  return guarded([&] {
    const AttentionValidator call(inputs, data_needed_in(context));
    const Outputs saved = call.saved_outputs(outputs);
    const Gradients wanted = call.gradients(gradients);
    const Context where = read_context(context, call.device());
    if (!where.has_work()) return;
    count_call(backend_of(call.device()).backward(call.problem(), saved, wanted, where), where);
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
