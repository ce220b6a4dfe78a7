// What the C ABI asks of a back end. Arguments arrive validated; any extent but the head counts and
// head sizes may be 0. Failures are thrown as Error. A pass returns the family that served it.
#pragma once

#include <string>

#include "attention/derivatives.h"
#include "base/call_counts.h"
#include "formulas/attention/dropout.h"
#include "formulas/attention/problem.h"

namespace trueattn {

struct AttentionBackend {
  std::string (*describe)(int device_id);
  size_t (*forward_workspace)(const Problem&, const Outputs&, const Context&);
  KernelFamily (*forward)(const Problem&, const Outputs&, const Context&);
  // These take the saved outputs. Given a direction, the backward pass is its tangent.
  size_t (*backward_workspace)(const Problem&, const Outputs&, const Derivatives&, const Context&);
  KernelFamily (*backward)(const Problem&, const Outputs&, const Derivatives&, const Context&);
  size_t (*tangent_workspace)(const Problem&, const Derivatives&, const Context&);
  KernelFamily (*tangent)(const Problem&, const Outputs&, const Derivatives&,
                          const Outputs& results, const Context&);
  void (*dropout_words)(const DropoutProblem&, const Context&);
};

namespace cpu {
const AttentionBackend& attention_backend();
}

}  // namespace trueattn
