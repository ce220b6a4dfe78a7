#include "cuda/plans/attention/backend.h"

#include "cuda/plans/attention/backward_plan.h"
#include "cuda/plans/attention/entries.h"
#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/scratch_limit.h"
#include "cuda/plans/attention/sums.h"

namespace trueattn::cuda {
namespace {

static_assert(has_gradients_for(6),
              "this back end writes those of q, k, v, bias, sinks and tables");

bool has_queries(const Problem& p) { return p.batch.count() > 0 && p.q_len > 0 && p.q_tokens > 0; }

// A workspace query must give the same answer for any addresses, so it plans for aligned ones.
constexpr auto kForgetAddress = [](const auto& /*spec*/, Operand& x) { x.data = nullptr; };

Problem without_addresses(Problem p) {
  for_each_input(kForgetAddress, p);
  return p;
}

Outputs without_addresses(Outputs o) {
  for_each_output(kForgetAddress, o);
  return o;
}

Gradients without_addresses(Gradients g) {
  for_each_cotangent(kForgetAddress, g);
  for_each_gradient(kForgetAddress, g);
  return g;
}

// The buffers and launches of a forward pass.
class ForwardPlan {
 public:
  ForwardPlan(const Problem& p, std::unique_ptr<ForwardKernel> kernel, Workspace& workspace)
      : kernel_(std::move(kernel)), preparation_(p, *kernel_, scratch_limit(), workspace) {
    kernel_->reserve(workspace);
  }

  void run(const Stream& stream, const Outputs& outputs) const {
    const Problem& p = preparation_.problem();
    preparation_.run(stream);
    kernel_->launch(stream, {p, outputs, make_scales(p), preparation_.summaries()});
  }

 private:
  std::unique_ptr<ForwardKernel> kernel_;
  Preparation preparation_;
};

size_t forward_workspace(const Problem& problem, const Outputs& outputs, const Context& context) {
  const DeviceProperties& device = device_properties(context.device.id);
  Workspace shared;
  const Functions functions(Entries(without_addresses(problem), shared).problem(), nullptr, shared);
  const Problem& p = functions.problem();
  size_t bytes = shared.bytes();
  if (!has_queries(p)) return bytes;
  for (const auto make_kernel : {choose_forward, portable_forward}) {
    Workspace counting = shared;
    const ForwardPlan plan(p, make_kernel(p, without_addresses(outputs), device), counting);
    bytes = greater(bytes, counting.bytes());
  }
  return bytes;
}

KernelFamily forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  const Stream stream(context);
  Workspace workspace(context);
  const Entries entries(problem, workspace);
  const Functions functions(entries.problem(), nullptr, workspace);
  const Problem& p = functions.problem();
  KernelFamily family = KernelFamily::kCudaPortable;
  std::optional<ForwardPlan> plan;
  if (has_queries(p)) {
    std::unique_ptr<ForwardKernel> kernel = choose_forward(p, outputs, stream.device());
    family = kernel->family();
    plan.emplace(p, std::move(kernel), workspace);
  }
  workspace.check_fits();
  entries.begin(stream);
  functions.begin(stream);
  if (plan) plan->run(stream, outputs);
  entries.finish(stream, outputs);
  return family;
}

size_t backward_workspace(const Problem& problem, const Outputs& outputs,
                          const Gradients& gradients, const Context& context) {
  const DeviceProperties& device = device_properties(context.device.id);
  Workspace shared;
  const Gradients g = without_addresses(gradients);
  const Functions functions(Entries(without_addresses(problem), shared).problem(), &g, shared);
  const Problem& p = functions.problem();
  size_t bytes = shared.bytes();
  if (!has_queries(p)) return bytes;
  for (const auto make_kernel : {choose_backward, portable_backward}) {
    Workspace counting = shared;
    const BackwardPlan plan(functions, outputs, g, make_kernel(p, g, device), device,
                            scratch_limit(), counting);
    bytes = greater(bytes, counting.bytes());
  }
  return bytes;
}

KernelFamily backward(const Problem& problem, const Outputs& outputs, const Gradients& gradients,
                      const Context& context) {
  const Stream stream(context);
  Workspace workspace(context);
  const Entries entries(problem, workspace);
  const Functions functions(entries.problem(), &gradients, workspace);
  const Problem& p = functions.problem();
  KernelFamily family = KernelFamily::kCudaPortable;
  std::optional<BackwardPlan> plan;
  if (has_queries(p)) {
    std::unique_ptr<BackwardKernel> kernel = choose_backward(p, gradients, stream.device());
    family = kernel->family();
    plan.emplace(functions, outputs, gradients, std::move(kernel), stream.device(), scratch_limit(),
                 workspace);
  }
  workspace.check_fits();
  entries.begin(stream);
  functions.begin(stream);
  if (plan) {
    plan->run(stream);
  } else {
    for_each_gradient([&](const InputSpec& spec,
                          const Operand& x) { fill_zeros(stream, x, extents_of(p, spec.axes)); },
                      gradients);
  }
  entries.finish(stream, gradients);
  return family;
}

void dropout_words(const DropoutProblem& p, const Context& context) {
  const Stream stream(context);
  const i64 tokens = p.rows(p.queries) * p.queries.tokens + p.rows(p.keys) * p.keys.tokens;
  stream.launch(Kernel("cuda/kernels/attention/helpers/dropout_words.cuh", "dropout_words",
                       kHelperThreads, 4),
                {ceil_div(tokens, kHelperThreads)}, 0, p);
}

}  // namespace

const AttentionBackend& attention_backend() {
  static const AttentionBackend backend{describe_device,    forward_workspace, forward,
                                        backward_workspace, backward,          dropout_words};
  return backend;
}

}  // namespace trueattn::cuda
