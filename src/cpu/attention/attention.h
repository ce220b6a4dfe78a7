// Attention on the CPU: the functions of AttentionBackend.
#pragma once

#include "base/context.h"
#include "formulas/attention/problem.h"

namespace trueattn::cpu {

size_t forward_workspace(const Problem& p, const Outputs& outputs, const Context& context);
void forward(const Problem& p, const Outputs& outputs, const Context& context);

size_t backward_workspace(const Problem& p, const Outputs& saved, const Gradients& gradients,
                          const Context& context);
void backward(const Problem& p, const Outputs& saved, const Gradients& gradients,
              const Context& context);

}  // namespace trueattn::cpu
