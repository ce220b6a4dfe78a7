#include "cuda/plans/attention/backend.h"

#include <algorithm>

#include "cuda/plans/attention/backward_plan.h"
#include "cuda/plans/attention/entries.h"
#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/scratch_limit.h"
#include "cuda/plans/attention/sums.h"

namespace trueattn::cuda {
namespace {

static_assert(has_gradients_for(7),
              "this back end knows those of q, k, v, bias, sinks, tables and slopes");

bool has_queries(const Problem& p) { return p.batch.count() > 0 && p.q_len > 0 && p.q_tokens > 0; }

// A workspace query must give the same answer for any addresses, so it plans for aligned ones.
constexpr auto kForgetAddress = [](const auto& /*spec*/, Operand& x) { x.data = nullptr; };

Problem without_addresses(Problem p) {
  for_each_input(kForgetAddress, p);
  return p;
}

Gradients without_addresses(Gradients g) {
  for_each_cotangent(kForgetAddress, g);
  for_each_gradient(kForgetAddress, g);
  return g;
}

// The buffers and launches of a forward pass, or of its tangent.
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

// Each of `choices` makes a kernel from the problem and the device.
template <class... Choices>
size_t bytes_to_write_outputs(const Problem& problem, const Derivatives& derivatives,
                              const Context& context, const Choices&... choices) {
  const DeviceProperties& device = device_properties(context.device.id);
  Workspace shared;
  const Functions functions(Entries(without_addresses(problem), shared).problem(), derivatives,
                            shared);
  const Problem& p = functions.problem();
  if (!has_queries(p)) return shared.bytes();
  const auto bytes_with = [&](const auto& choose) {
    Workspace counting = shared;
    const ForwardPlan plan(p, choose(p, device), counting);
    return counting.bytes();
  };
  return std::max({bytes_with(choices)...});
}

template <class Choose>
KernelFamily write_outputs(const Problem& problem, const Derivatives& derivatives,
                           const Outputs& outputs, const Context& context, const Choose& choose) {
  const Stream stream(context);
  Workspace workspace(context);
  const Entries entries(problem, workspace);
  const Functions functions(entries.problem(), derivatives, workspace);
  const Problem& p = functions.problem();
  KernelFamily family = KernelFamily::kCudaPortable;
  std::optional<ForwardPlan> plan;
  if (has_queries(p)) {
    std::unique_ptr<ForwardKernel> kernel = choose(p, stream.device());
    family = kernel->family();
    plan.emplace(p, std::move(kernel), workspace);
  }
  workspace.check_fits();
  entries.begin(stream);
  functions.begin(stream);
  if (plan) plan->run(stream, outputs);
  entries.finish(stream, outputs, derivatives.order() == 0 ? -INFINITY : 0);
  return family;
}

size_t forward_workspace(const Problem& problem, const Outputs& /*outputs*/,
                         const Context& context) {
  return bytes_to_write_outputs(problem, {}, context, choose_forward, portable_forward);
}

KernelFamily forward(const Problem& problem, const Outputs& outputs, const Context& context) {
  return write_outputs(problem, {}, outputs, context, choose_forward);
}

size_t tangent_workspace(const Problem& problem, const Derivatives& derivatives,
                         const Context& context) {
  return bytes_to_write_outputs(problem, derivatives, context,
                                [&](const Problem& p, const DeviceProperties& device) {
                                  return portable_tangent(p, {}, derivatives.directions, device);
                                });
}

KernelFamily tangent(const Problem& problem, const Outputs& saved, const Derivatives& derivatives,
                     const Outputs& results, const Context& context) {
  return write_outputs(problem, derivatives, results, context,
                       [&](const Problem& p, const DeviceProperties& device) {
                         return portable_tangent(p, saved, derivatives.directions, device);
                       });
}

size_t backward_workspace(const Problem& problem, const Outputs& outputs,
                          const Derivatives& derivatives, const Context& context) {
  const DeviceProperties& device = device_properties(context.device.id);
  Workspace shared;
  const Gradients g = without_addresses(*derivatives.gradients);
  const Derivatives wanted{&g, derivatives.directions};
  const Functions functions(Entries(without_addresses(problem), shared).problem(), wanted, shared);
  const Problem& p = functions.problem();
  size_t bytes = shared.bytes();
  if (!has_queries(p)) return bytes;
  for (const auto make_kernel : {choose_backward, portable_backward}) {
    Workspace counting = shared;
    const BackwardPlan plan(functions, outputs, wanted, make_kernel(p, wanted, device), device,
                            scratch_limit(), counting);
    bytes = greater(bytes, counting.bytes());
  }
  return bytes;
}

KernelFamily backward(const Problem& problem, const Outputs& outputs,
                      const Derivatives& derivatives, const Context& context) {
  const Gradients& gradients = *derivatives.gradients;
  const Stream stream(context);
  Workspace workspace(context);
  const Entries entries(problem, workspace);
  const Functions functions(entries.problem(), derivatives, workspace);
  const Problem& p = functions.problem();
  KernelFamily family = KernelFamily::kCudaPortable;
  std::optional<BackwardPlan> plan;
  if (has_queries(p)) {
    std::unique_ptr<BackwardKernel> kernel = choose_backward(p, derivatives, stream.device());
    family = kernel->family();
    plan.emplace(functions, outputs, derivatives, std::move(kernel), stream.device(),
                 scratch_limit(), workspace);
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
  static const AttentionBackend backend{
      describe_device, forward_workspace, forward, backward_workspace,
      backward,        tangent_workspace, tangent, dropout_words};
  return backend;
}

}  // namespace trueattn::cuda
