// Checks a tensor against a call's batch axes and views it as an Operand.
#pragma once

#include <initializer_list>

#include "base/arguments.h"
#include "formulas/attention/problem.h"

namespace trueattn {

// An axis after the batch axes.
struct ExpectedAxis {
  const char* label;
  i64 size;
  bool broadcasts = false;  // It may have size 1, or be absent if all before it are.
};
using ExpectedAxes = std::initializer_list<ExpectedAxis>;

class OperandReader {
 public:
  // The batch axes are those of `leader` before its last three, which `labels` names.
  OperandReader(TensorReader& tensors, const Tensor& leader, const char* labels);

  const BatchShape& batch() const { return batch_; }
  int batch_rank() const { return batch_rank_; }

  // Each gives an absent Operand for a null tensor.
  Operand input(const char* name, const trueattn_tensor* tensor, TypeList types,
                ExpectedAxes axes) const;
  // Has every batch axis in full.
  Operand output(const char* name, const trueattn_tensor* tensor, TypeList types,
                 ExpectedAxes axes) const;
  // Summed over the axes on which it broadcasts.
  Operand sum(const char* name, const trueattn_tensor* tensor, TypeList types,
              ExpectedAxes axes) const;

  Operand view(const Tensor& tensor, TypeList types, ExpectedAxes axes,
               bool batch_broadcasts) const;

 private:
  [[noreturn]] void fail_shape(const Tensor& tensor, ExpectedAxes axes,
                               bool batch_broadcasts) const;

  TensorReader& tensors_;
  BatchShape batch_{{1, 1, 1, 1}};
  int batch_rank_;
};

// Checks that an axis fits the kernels' 32-bit indices.
int checked_extent(const Tensor& tensor, int from_end, const char* what, i64 least, i64 most);

}  // namespace trueattn
