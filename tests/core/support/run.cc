#include "support/run.h"

#include <algorithm>
#include <stdexcept>

#include "formulas/attention/operands.h"
#include "support/tangents.h"

namespace trueattn::testing {
namespace {

void throw_on_failure(trueattn_status status) {
  if (status != TRUEATTN_OK) throw std::runtime_error(trueattn_last_error());
}

}  // namespace

void* Device::upload(const void* host, size_t bytes) {
  const auto* first = static_cast<const uint8_t*>(host);
  return copies_.emplace_back(first, first + bytes).data();
}

void Device::download(void* host, const void* device, size_t bytes) {
  std::copy_n(static_cast<const uint8_t*>(device), bytes, static_cast<uint8_t*>(host));
}

Call::Call(const Case& problem, Device& device) : context(device.context()), device_(device) {
  inputs.struct_size = sizeof inputs;
  outputs.struct_size = sizeof outputs;
  gradients.struct_size = sizeof gradients;
  place_inputs(problem);
  if (problem.dropout > 0) place_dropout_words(problem);
  place_outputs(problem, "", outputs);
  place_gradients(problem, "", gradients);
  place_tangents(problem);
}

const trueattn_tensor* Call::place(const std::string& name, const Array* array) {
  if (array == nullptr) return nullptr;
  void* base = array->storage.empty()
                   ? nullptr
                   : device_.upload(array->storage.data(), array->storage.size());
  return &(tensors_[name] = array->view(base, device_.id()));
}

const trueattn_tensor* Call::place_result(const std::string& name, DType type, const Shape& shape,
                                          Layout layout) {
  return place(name, &(results_[name] = Array(type, shape, layout)));
}

void Call::place_inputs(const Case& problem) {
  const std::map<std::string, const trueattn_tensor**> fields = {
      {"q", &inputs.q},
      {"k", &inputs.k},
      {"v", &inputs.v},
      {"bias", &inputs.bias},
      {"mask", &inputs.mask},
      {"q_offsets", &inputs.q_offsets},
      {"q_positions", &inputs.q_positions},
      {"q_lengths", &inputs.q_lengths},
      {"kv_lengths", &inputs.kv_lengths},
      {"q_segment_ids", &inputs.q_segment_ids},
      {"kv_segment_ids", &inputs.kv_segment_ids},
      {"alibi_slopes", &inputs.alibi_slopes},
      {"sinks", &inputs.sinks},
      {"q_starts", &inputs.q_starts},
      {"kv_starts", &inputs.kv_starts},
      {"page_table", &inputs.page_table},
      {"real_tables", &inputs.real_tables},
      {"integer_tables", &inputs.integer_tables},
      {"bool_tables", &inputs.bool_tables},
      {"entry_numbers", &inputs.entry_numbers},
      {"head_origin", &inputs.head_origin},
      {"key_origin", &inputs.key_origin},
      {"scales", &inputs.scales},
      {"d_out", &gradients.d_out},
      {"d_lse", &gradients.d_lse}};
  for (const auto& [name, array] : problem.arrays) *fields.at(name) = place(name, &array);

  const auto set = [&](const auto& option, auto& field, uint64_t flag) {
    if (!option) return;
    field = *option;
    inputs.flags |= flag;
  };
  inputs.flags =
      (problem.causal ? TRUEATTN_CAUSAL : 0) | (problem.row_invariant ? TRUEATTN_ROW_INVARIANT : 0);
  set(problem.q_offset, inputs.q_offset, TRUEATTN_HAS_Q_OFFSET);
  set(problem.window_left, inputs.window_left, TRUEATTN_HAS_WINDOW_LEFT);
  set(problem.window_right, inputs.window_right, TRUEATTN_HAS_WINDOW_RIGHT);
  set(problem.scale, inputs.scale, TRUEATTN_HAS_SCALE);
  set(problem.softcap, inputs.softcap, TRUEATTN_HAS_SOFTCAP);
  inputs.dropout = problem.dropout;
  expressions_ = problem.expressions;
  constants_ = problem.constants;
  inputs.expressions = {expressions_.data(), std::ssize(expressions_)};
  inputs.constants = {constants_.data(), std::ssize(constants_)};
}

void Call::place_dropout_words(const Case& problem) {
  const auto words = [&](const char* name, const Shape& batch, int64_t length) {
    return place_result(name, DType::kUInt32, batch + Shape{problem.heads(), length, 2},
                        Layout::kDense);
  };
  trueattn_dropout_arguments arguments{};
  arguments.struct_size = sizeof arguments;
  arguments.q_words = inputs.q_dropout_words =
      words("q_dropout_words", problem.batch(), problem.q_len());
  const Case& keys = inputs.page_table == nullptr ? problem : *problem.padded;
  arguments.kv_words = inputs.kv_dropout_words =
      words("kv_dropout_words", keys.batch(), keys.kv_len());
  arguments.q_starts = inputs.q_starts;
  arguments.kv_starts = inputs.kv_starts;
  arguments.seed = problem.seed;
  std::ranges::copy(problem.dropout_origin, arguments.origin);
  throw_on_failure(trueattn_dropout_words(&arguments, &context));
}

void Call::place_outputs(const Case& problem, const std::string& prefix,
                         trueattn_attention_outputs& to) {
  const Layout layout = problem.result_layout;
  const DType type = problem.type();
  const Shape out = problem.batch() + Shape{problem.q_len(), problem.heads(), problem.v_dim()};
  const Shape rows = problem.batch() + Shape{problem.heads(), problem.q_len()};
  to.struct_size = sizeof to;
  to.out = place_result(prefix + "out", type, out, layout);
  to.lse = place_result(prefix + "lse", sum_type(type), rows, layout);
  if (problem.gradients.empty() && problem.directions.empty()) return;
  if (size_of(type) == 2) to.out_residue = place_result(prefix + "out_residue", type, out, layout);
  if (prefix.empty())
    to.row_stats = place_result("row_stats", sum_type(type), rows + Shape{2}, layout);
}

void Call::place_gradients(const Case& problem, const std::string& prefix,
                           trueattn_attention_gradients& to) {
  for_each_gradient(
      [&](const InputSpec& spec, const trueattn_tensor*& field) {
        const auto wanted = problem.gradients.find(spec.gradient);
        if (wanted == problem.gradients.end()) return;
        field = place_result(prefix + spec.gradient, problem[spec.field].type, wanted->second,
                             problem.result_layout);
      },
      to);
}

void Call::place_tangents(const Case& problem) {
  if (problem.directions.empty()) return;
  gradient_tangents = gradients;
  place_gradients(problem, "t_", gradient_tangents);
  if (problem.directions.size() > 1) place_outputs(problem, "tt_", output_tangents[2]);
  for (size_t n = 0; n < problem.directions.size(); ++n) {
    const std::string prefix = n == 0 ? "t_" : "second_t_";
    const auto tangent = [&](const char* name) -> const trueattn_tensor* {
      if (std::ranges::count(problem.directions[n], name) == 0) return nullptr;
      return place(prefix + name, &(tangents_[prefix + name] = tangent_of(problem, name, n)));
    };
    trueattn_attention_outputs& moved = output_tangents[n];
    place_outputs(problem, prefix, moved);
    trueattn_attention_tangents& to = directions[n];
    to.struct_size = sizeof to;
    to.t_out = moved.out;
    to.t_out_residue = moved.out_residue;
    to.t_lse = moved.lse;
    to.t_d_out = tangent("d_out");
    to.t_d_lse = tangent("d_lse");
    for_each_tangent(
        [&](const InputSpec& spec, const trueattn_tensor*& field) { field = tangent(spec.field); },
        to);
  }
}

template <class Query, class Pass, class... Structs>
trueattn_status Call::run_pass(Query query, Pass pass, const Structs*... structs) {
  size_t bytes = 0;
  const trueattn_status status = query(&inputs, &outputs, structs..., &context, &bytes);
  if (status != TRUEATTN_OK) return status;
  const std::vector<uint8_t> poison(bytes + 1, 0xff);
  context.workspace = static_cast<char*>(device_.upload(poison.data(), poison.size())) + 1;
  context.workspace_bytes = bytes;
  return pass(&inputs, &outputs, structs..., &context);
}

trueattn_status Call::forward() {
  return run_pass(trueattn_attention_forward_workspace, trueattn_attention_forward);
}

trueattn_status Call::backward() {
  return run_pass(trueattn_attention_backward_workspace, trueattn_attention_backward, &gradients);
}

trueattn_status Call::forward_tangent(size_t direction) {
  const trueattn_attention_tangents* const no_second = nullptr;
  return run_pass(trueattn_attention_forward_tangent_workspace, trueattn_attention_forward_tangent,
                  &directions[direction], no_second, &output_tangents[direction]);
}

trueattn_status Call::second_tangent() {
  return run_pass(trueattn_attention_forward_tangent_workspace, trueattn_attention_forward_tangent,
                  &directions.front(), &directions.back(), &output_tangents.back());
}

trueattn_status Call::backward_tangent() {
  return run_pass(trueattn_attention_backward_tangent_workspace,
                  trueattn_attention_backward_tangent, &gradient_tangents, directions.data());
}

Arrays Call::results() {
  for (auto& [name, array] : results_) {
    if (array.storage.empty()) continue;
    device_.download(array.storage.data(), tensors_.at(name).data, array.storage.size());
  }
  return results_;
}

Arrays run(const Case& problem, Device& device) {
  Call call(problem, device);
  throw_on_failure(call.forward());
  if (!problem.gradients.empty()) throw_on_failure(call.backward());
  for (size_t n = 0; n < problem.directions.size(); ++n) throw_on_failure(call.forward_tangent(n));
  if (problem.directions.size() > 1) throw_on_failure(call.second_tangent());
  if (!problem.directions.empty() && !problem.gradients.empty())
    throw_on_failure(call.backward_tangent());
  return call.results();
}

Arrays run(const Case& problem, int threads) {
  Device cpu(threads);
  return run(problem, cpu);
}

}  // namespace trueattn::testing
