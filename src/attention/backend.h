// What the C ABI asks of a back end. Arguments arrive validated; any extent but the head counts and
// head sizes may be 0. Failures are thrown as Error. A pass returns the family that served it.
#pragma once

#include <string>

#include "base/call_counts.h"
#include "formulas/attention/dropout.h"
#include "formulas/attention/problem.h"

namespace trueattn {

struct AttentionBackend {
  std::string (*describe)(int device_id);
  size_t (*forward_workspace)(const Problem&, const Outputs&, const Context&);
  KernelFamily (*forward)(const Problem&, const Outputs&, const Context&);
  size_t (*backward_workspace)(const Problem&, const Outputs&, const Gradients&, const Context&);
  KernelFamily (*backward)(const Problem&, const Outputs&, const Gradients&, const Context&);
  void (*dropout_words)(const DropoutProblem&, const Context&);
};

namespace cpu {
const AttentionBackend& attention_backend();
}

}  // namespace trueattn
