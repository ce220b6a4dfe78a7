#include "attention/backend.h"

#include "cpu/attention/attention.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"

namespace trueattn::cpu {
namespace {

static_assert(has_gradients_for(5), "this back end writes d_q, d_k, d_v, d_bias and d_sinks");

std::string describe(int /*device_id*/) { return kInstructionSets[active_instruction_set()]; }

KernelFamily run_forward(const Problem& p, const Outputs& outputs, const Context& context) {
  forward(p, outputs, context);
  return KernelFamily::kCpuAttention;
}

KernelFamily run_backward(const Problem& p, const Outputs& outputs, const Gradients& gradients,
                          const Context& context) {
  backward(p, outputs, gradients, context);
  return KernelFamily::kCpuAttention;
}

void dropout_words(const DropoutProblem& p, const Context& context) {
  constexpr double kOperationsPerToken = 500;
  const i64 heads = p.batch.count() * p.heads;
  const double tokens = static_cast<double>(heads) * (p.q_len + p.kv_len);
  const int threads = thread_count(context, heads, tokens * kOperationsPerToken);
  parallel_for(threads, Subnormals::kKeep, tokens > 0 ? heads : 0, [&](i64 index, int /*worker*/) {
    const DropoutWriter writer(p, index / p.heads, static_cast<int>(index % p.heads));
    for (int query = 0; query < p.q_len; ++query) writer.write_query(query);
    for (int key = 0; key < p.kv_len; ++key) writer.write_key(key);
  });
}

}  // namespace

const AttentionBackend& attention_backend() {
  static constexpr AttentionBackend kBackend = {
      describe, forward_workspace, run_forward, backward_workspace, run_backward, dropout_words};
  return kBackend;
}

}  // namespace trueattn::cpu
