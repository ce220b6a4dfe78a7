// Attention on the CPU: the functions of AttentionBackend.
#pragma once

#include "attention/derivatives.h"
#include "base/context.h"

namespace trueattn::cpu {

size_t forward_workspace(const Problem& p, const Outputs& outputs, const Context& context);
void forward(const Problem& p, const Outputs& outputs, const Context& context);

size_t backward_workspace(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
                          const Context& context);
void backward(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
              const Context& context);

size_t tangent_workspace(const Problem& p, const Derivatives& derivatives, const Context& context);
void tangent(const Problem& p, const Outputs& saved, const Derivatives& derivatives,
             const Outputs& results, const Context& context);

}  // namespace trueattn::cpu
