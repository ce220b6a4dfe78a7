// The one validator of attention calls, for every front end and back end.
#pragma once

#include "attention/operand_reader.h"
#include "formulas/attention/dropout.h"
#include "formulas/attention/problem.h"
#include "trueattn/attention.h"

namespace trueattn {

// Reads the inputs when constructed, and the call's other structs on request.
class AttentionValidator {
 public:
  AttentionValidator(const trueattn_attention_inputs* inputs, TensorReader::Data data);

  const Problem& problem() const { return problem_; }
  trueattn_device device() const { return tensors_.device(); }

  Outputs outputs_to_write(const trueattn_attention_outputs* outputs) const;
  Outputs saved_outputs(const trueattn_attention_outputs* outputs) const;
  Gradients gradients(const trueattn_attention_gradients* gradients) const;

  // What a pass needs of the forward tangent's results.
  enum class Moved { kNothing, kLse, kOutputs };
  Tangents tangents(const trueattn_attention_tangents* tangents, Moved needed) const;

 private:
  void read_sizes();
  void read_pages(const Tensor& k);
  void read_longest_lengths();
  void read_functions();
  void read_operands();
  void read_scale();
  void read_visibility();
  void read_dropout();
  Outputs read_outputs(const trueattn_attention_outputs* outputs, Access access) const;
  Operand read(const char* name, const trueattn_tensor* tensor, Access access, Types types,
               const char* axes, Batch batch) const;
  void expect_derivative(const InputSpec& spec, const char* name) const;
  bool has(uint64_t flag) const { return (inputs_.flags & flag) != 0; }

  trueattn_attention_inputs inputs_;
  TensorReader tensors_;
  Tensor q_;
  Problem problem_{};
  OperandReader operands_;
};

DropoutProblem validate_dropout(const trueattn_dropout_arguments* arguments, TensorReader& tensors);

}  // namespace trueattn
