// Checks a tensor against a call's sizes and views it as an Operand.
#pragma once

#include <string_view>

#include "base/arguments.h"
#include "formulas/attention/problem.h"

namespace trueattn {

// Whether a tensor may lack batch axes, or have size 1 on them.
enum class Batch { kWhole, kBroadcasts };

class OperandReader {
 public:
  // Reads `sizes` each time that it is used. Sets its batch to the axes of `leader` before the last
  // three, which `axes` names, and to the sequences of `q_starts` if that is given.
  OperandReader(TensorReader& tensors, Problem& sizes, const Tensor& leader, std::string_view axes,
                const trueattn_tensor* q_starts);

  // Without the sequences.
  int batch_rank() const { return batch_rank_; }

  // `axes` are as in the operand table.
  Operand view(const Tensor& tensor, TypeList types, std::string_view axes, Batch batch) const;

  // For paged keys or values, whose pages lie `page_stride` apart.
  Operand view_pages(const Tensor& tensor, TypeList types, char head_size, i64& page_stride) const;

  // The same as `view`, and absent for a null tensor.
  Operand read(const char* name, const trueattn_tensor* tensor, Access access, TypeList types,
               std::string_view axes, Batch batch) const {
    return tensor == nullptr ? Operand{}
                             : view(tensors_.required(name, tensor, access), types, axes, batch);
  }

 private:
  bool has_sequence_axis(std::string_view axes) const;
  // Returns the strides of `axes`.
  std::array<i64, 4> match(const Tensor& tensor, std::string_view axes, Batch batch,
                           Operand& result) const;
  [[noreturn]] void fail_shape(const Tensor& tensor, std::string_view axes, Batch batch) const;

  TensorReader& tensors_;
  const Problem& sizes_;
  int batch_rank_;
};

// Checks that an axis fits the kernels' 32-bit indices.
int checked_extent(const Tensor& tensor, int from_end, const char* what, i64 least, i64 most);

}  // namespace trueattn
