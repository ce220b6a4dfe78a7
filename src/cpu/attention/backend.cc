#include "attention/backend.h"

#include "cpu/attention/attention.h"
#include "cpu/dispatch.h"
#include "cpu/threads.h"

namespace trueattn::cpu {
namespace {

static_assert(has_gradients_for(7),
              "this back end knows those of q, k, v, bias, sinks, tables and slopes");

std::string describe(int /*device_id*/) { return kInstructionSets[active_instruction_set()]; }

KernelFamily run_forward(const Problem& p, const Outputs& outputs, const Context& context) {
  forward(p, outputs, context);
  return KernelFamily::kCpuAttention;
}

KernelFamily run_backward(const Problem& p, const Outputs& outputs, const Derivatives& derivatives,
                          const Context& context) {
  backward(p, outputs, derivatives, context);
  return KernelFamily::kCpuAttention;
}

KernelFamily run_tangent(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
                         const Outputs& results, const Context& context) {
  tangent(p, saved, derivatives, results, context);
  return KernelFamily::kCpuAttention;
}

void dropout_words(const DropoutProblem& p, const Context& context) {
  constexpr double kOperationsPerToken = 500;
  const i64 query_rows = p.queries.tokens > 0 ? p.rows(p.queries) : 0;
  const i64 key_rows = p.keys.tokens > 0 ? p.rows(p.keys) : 0;
  const double tokens = static_cast<double>(query_rows) * p.queries.tokens +
                        static_cast<double>(key_rows) * p.keys.tokens;
  const int threads = thread_count(context, query_rows + key_rows, tokens * kOperationsPerToken);
  parallel_for(threads, Subnormals::kKeep, query_rows + key_rows, [&](i64 index, int /*worker*/) {
    const TokenWords& side = index < query_rows ? p.queries : p.keys;
    for (int token = 0; token < side.tokens;) {
      const DropoutWriter writer(p, side, index < query_rows ? index : index - query_rows, token);
      for (; token < writer.end(); ++token) writer.write(token);
    }
  });
}

}  // namespace

const AttentionBackend& attention_backend() {
  static constexpr AttentionBackend kBackend = {
      describe,     forward_workspace, run_forward, backward_workspace,
      run_backward, tangent_workspace, run_tangent, dropout_words};
  return kBackend;
}

}  // namespace trueattn::cpu
