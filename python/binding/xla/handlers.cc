// XLA FFI handlers over the C ABI. trueattn/jax/_backends/native.py finds them by their symbols.
#include <exception>
#include <memory>
#include <new>
#include <string>

#include "call.h"
#include "formulas/attention/operands.h"
#include "trueattn/attention.h"

namespace trueattn::xla {
namespace {

using Field = const trueattn_tensor*;

trueattn_attention_inputs read_inputs(const Call& call) {
  auto inputs = empty_struct<trueattn_attention_inputs>();
  for_each_input([&](const InputSpec& spec, Field& field) { field = call.tensor(spec.field); },
                 inputs);
  for_each_scalar([&](const char* name, auto& field) { call.read(name, field); }, inputs);
  return inputs;
}

// The names of the forward tangent's results, and of all in a second direction, have a prefix.
trueattn_attention_outputs read_outputs(const Call& call, const std::string& prefix = "") {
  auto outputs = empty_struct<trueattn_attention_outputs>();
  for_each_output(
      [&](const OutputSpec& spec, Field& field) { field = call.tensor(prefix + spec.field); },
      outputs);
  return outputs;
}

trueattn_attention_gradients read_gradients(const Call& call) {
  auto gradients = empty_struct<trueattn_attention_gradients>();
  for_each_cotangent([&](const OutputSpec& spec, Field& field) { field = call.tensor(spec.field); },
                     gradients);
  for_each_gradient(
      [&](const InputSpec& spec, Field& field) { field = call.tensor(spec.gradient); }, gradients);
  return gradients;
}

trueattn_attention_tangents read_tangents(const Call& call, const std::string& prefix = "") {
  auto tangents = empty_struct<trueattn_attention_tangents>();
  for_each_row_tangent(
      [&](const OutputSpec& spec, Field& field) { field = call.tensor(prefix + spec.field); },
      tangents);
  for_each_tangent(
      [&](const InputSpec& spec, Field& field) { field = call.tensor(prefix + spec.tangent); },
      tangents);
  return tangents;
}

// The workspace was sized when the program was lowered. On the CPU the thread that runs it may have
// a larger OpenMP team than that one had, and then gets its workspace from the heap.
template <class Query, class Pass, class... Structs>
trueattn_status run_pass(const Call& call, Query query, Pass pass, const Structs&... structs) {
  trueattn_context context = call.context();
  std::unique_ptr<void, void (*)(void*)> spare(nullptr, ::operator delete);
  if (call.on_cpu()) {
    size_t bytes = 0;
    const trueattn_status status = query(&structs..., &context, &bytes);
    if (status != TRUEATTN_OK) return status;
    if (bytes > context.workspace_bytes) {
      spare.reset(::operator new(bytes));
      context.workspace = spare.get();
      context.workspace_bytes = bytes;
    }
  }
  return pass(&structs..., &context);
}

trueattn_status forward(const Call& call) {
  return run_pass(call, trueattn_attention_forward_workspace, trueattn_attention_forward,
                  read_inputs(call), read_outputs(call));
}

trueattn_status backward(const Call& call) {
  return run_pass(call, trueattn_attention_backward_workspace, trueattn_attention_backward,
                  read_inputs(call), read_outputs(call), read_gradients(call));
}

trueattn_status tangent(const Call& call) {
  const trueattn_attention_tangents given = read_tangents(call, "second_");
  const trueattn_attention_tangents* const second = given.t_lse == nullptr ? nullptr : &given;
  return run_pass(
      call,
      [&](auto inputs, auto outputs, auto first, auto results, auto context, size_t* bytes) {
        return trueattn_attention_forward_tangent_workspace(inputs, outputs, first, second, results,
                                                            context, bytes);
      },
      [&](auto inputs, auto outputs, auto first, auto results, auto context) {
        return trueattn_attention_forward_tangent(inputs, outputs, first, second, results, context);
      },
      read_inputs(call), read_outputs(call), read_tangents(call), read_outputs(call, "result_"));
}

trueattn_status backward_tangent(const Call& call) {
  return run_pass(call, trueattn_attention_backward_tangent_workspace,
                  trueattn_attention_backward_tangent, read_inputs(call), read_outputs(call),
                  read_gradients(call), read_tangents(call));
}

trueattn_status dropout_words(const Call& call) {
  auto arguments = empty_struct<trueattn_dropout_arguments>();
  arguments.q_words = call.tensor("q_dropout_words");
  arguments.kv_words = call.tensor("kv_dropout_words");
  arguments.seeds = call.tensor("seeds");
  arguments.origins = call.tensor("origins");
  arguments.q_starts = call.tensor("q_starts");
  arguments.kv_starts = call.tensor("kv_starts");
  arguments.mapped_axes = call.attribute<int64_t>("mapped_axes");
  const trueattn_context context = call.context();
  return trueattn_dropout_words(&arguments, &context);
}

ffi::ErrorCode error_code(trueattn_status status) {
  switch (status) {
    case TRUEATTN_INVALID_VALUE:
    case TRUEATTN_INVALID_TYPE:
      return ffi::ErrorCode::kInvalidArgument;
    case TRUEATTN_UNAVAILABLE:
      return ffi::ErrorCode::kUnavailable;
    case TRUEATTN_OUT_OF_MEMORY:
      return ffi::ErrorCode::kResourceExhausted;
    default:
      return ffi::ErrorCode::kInternal;
  }
}

using Body = trueattn_status (*)(const Call&);

// No exception may reach XLA.
template <class... Arguments>
ffi::Error guarded(Body body, const Arguments&... arguments) {
  try {
    const trueattn_status status = body(Call(arguments...));
    if (status == TRUEATTN_OK) return ffi::Error::Success();
    return {error_code(status), trueattn_last_error()};
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, "trueattn is out of host memory"};
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

template <Body kBody>
ffi::Error on_cpu(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes) {
  return guarded(kBody, operands, results, attributes, trueattn_device{TRUEATTN_CPU, 0}, nullptr,
                 0U);
}

template <Body kBody>
ffi::Error on_cuda(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, int32_t device, void* stream) {
  return guarded(kBody, operands, results, attributes, trueattn_device{TRUEATTN_CUDA, device},
                 stream, 0U);
}

// Loading a kernel while NCCL's kernels run can deadlock the GPUs of one process. XLA initializes
// all of a program's calls before it starts any collective.
template <Body kBody>
ffi::Error load_on_cuda(ffi::RemainingArgs operands, ffi::RemainingRets results,
                        ffi::Dictionary attributes, int32_t device) {
  return guarded(kBody, operands, results, attributes, trueattn_device{TRUEATTN_CUDA, device},
                 nullptr, TRUEATTN_PREPARE_ONLY);
}

template <ffi::ExecutionStage kStage = ffi::ExecutionStage::kExecute>
auto call_binding() {
  return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs();
}

auto cuda_binding() {
  return call_binding().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<void*>>();
}

auto loading_binding() {
  return call_binding<ffi::ExecutionStage::kInitialize>().Ctx<ffi::DeviceOrdinal>();
}

}  // namespace

// On CUDA a call only queues work on XLA's stream, so it may be captured.
#define TRUEATTN_DEFINE_HANDLERS(body)                                                             \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(trueattn_xla_##body##_cpu, on_cpu<body>, call_binding());          \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(trueattn_xla_##body##_cuda, on_cuda<body>, cuda_binding(),         \
                                {ffi::Traits::kCmdBufferCompatible});                              \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(trueattn_xla_##body##_load, load_on_cuda<body>, loading_binding(), \
                                {ffi::Traits::kCmdBufferCompatible})

#pragma GCC visibility push(default)
TRUEATTN_DEFINE_HANDLERS(forward);
TRUEATTN_DEFINE_HANDLERS(backward);
TRUEATTN_DEFINE_HANDLERS(tangent);
TRUEATTN_DEFINE_HANDLERS(backward_tangent);
TRUEATTN_DEFINE_HANDLERS(dropout_words);
#pragma GCC visibility pop

}  // namespace trueattn::xla
