// Attention on the CPU: the functions of AttentionBackend.
#pragma once

#include "common/problem.h"
#include "core/context.h"

// Like TRUEATTN_DISPATCH, for a function whose copy with bfloat16 dot products serves no other
// type.
#define TRUEATTN_DISPATCH_FOR(type, function)                                             \
  ::trueattn::cpu::choose_copy<decltype(HWY_STATIC_DISPATCH(function))>(                  \
      {(type) == ::trueattn::DType::kBFloat16 ? HWY_CHOOSE_AVX3_ZEN4(function) : nullptr, \
       HWY_CHOOSE_AVX3(function), HWY_CHOOSE_AVX2(function), &HWY_STATIC_DISPATCH(function)})

namespace trueattn::cpu {

size_t forward_workspace(const Problem& p, const Outputs& outputs, const Context& context);
void forward(const Problem& p, const Outputs& outputs, const Context& context);

size_t backward_workspace(const Problem& p, const Outputs& saved, const Gradients& gradients,
                          const Context& context);
void backward(const Problem& p, const Outputs& saved, const Gradients& gradients,
              const Context& context);

}  // namespace trueattn::cpu
