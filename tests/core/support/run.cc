#include "support/run.h"

#include <algorithm>
#include <stdexcept>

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
  place_results(problem);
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

void Call::place_results(const Case& problem) {
  const Layout layout = problem.result_layout;
  const DType type = problem.type();
  const Shape out = problem.batch() + Shape{problem.q_len(), problem.heads(), problem.v_dim()};
  const Shape rows = problem.batch() + Shape{problem.heads(), problem.q_len()};
  outputs.out = place_result("out", type, out, layout);
  outputs.lse = place_result("lse", sum_type(type), rows, layout);
  if (problem.gradients.empty()) return;
  if (size_of(type) == 2) outputs.out_residue = place_result("out_residue", type, out, layout);
  outputs.row_stats = place_result("row_stats", sum_type(type), rows + Shape{2}, layout);
  const std::map<std::string, const trueattn_tensor**> fields = {
      {"d_q", &gradients.d_q},         {"d_k", &gradients.d_k},
      {"d_v", &gradients.d_v},         {"d_bias", &gradients.d_bias},
      {"d_sinks", &gradients.d_sinks}, {"d_real_tables", &gradients.d_real_tables}};
  for (const auto& [name, shape] : problem.gradients) {
    *fields.at(name) = place_result(name, problem[name.substr(2)].type, shape, layout);
  }
}

void Call::supply_workspace(size_t bytes) {
  const std::vector<uint8_t> poison(bytes + 1, 0xff);
  context.workspace = static_cast<char*>(device_.upload(poison.data(), poison.size())) + 1;
  context.workspace_bytes = bytes;
}

trueattn_status Call::forward() {
  size_t bytes = 0;
  const trueattn_status status =
      trueattn_attention_forward_workspace(&inputs, &outputs, &context, &bytes);
  if (status != TRUEATTN_OK) return status;
  supply_workspace(bytes);
  return trueattn_attention_forward(&inputs, &outputs, &context);
}

trueattn_status Call::backward() {
  size_t bytes = 0;
  const trueattn_status status =
      trueattn_attention_backward_workspace(&inputs, &outputs, &gradients, &context, &bytes);
  if (status != TRUEATTN_OK) return status;
  supply_workspace(bytes);
  return trueattn_attention_backward(&inputs, &outputs, &gradients, &context);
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
  return call.results();
}

Arrays run(const Case& problem, int threads) {
  Device cpu(threads);
  return run(problem, cpu);
}

}  // namespace trueattn::testing
