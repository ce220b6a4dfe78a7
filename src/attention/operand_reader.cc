#include "attention/operand_reader.h"

#include <vector>

namespace trueattn {

OperandReader::OperandReader(TensorReader& tensors, const Tensor& leader, const char* labels)
    : tensors_(tensors), batch_rank_(leader.rank - 3) {
  if (batch_rank_ < 0 || batch_rank_ > kMaxBatchAxes) {
    fail_value(leader.name, " has shape ", shape_text(leader.shape()), "; expected (B, ", labels,
               ") with at most ", kMaxBatchAxes, " batch axes B");
  }
  for (int axis = 0; axis < batch_rank_; ++axis) {
    batch_.size[kMaxBatchAxes - batch_rank_ + axis] = leader.size[axis];
  }
}

Operand OperandReader::input(const char* name, const trueattn_tensor* tensor, TypeList types,
                             ExpectedAxes axes) const {
  if (tensor == nullptr) return {};
  return view(tensors_.required(name, tensor), types, axes, true);
}

Operand OperandReader::output(const char* name, const trueattn_tensor* tensor, TypeList types,
                              ExpectedAxes axes) const {
  if (tensor == nullptr) return {};
  return view(tensors_.required(name, tensor, Access::kWrite), types, axes, false);
}

Operand OperandReader::sum(const char* name, const trueattn_tensor* tensor, TypeList types,
                           ExpectedAxes axes) const {
  if (tensor == nullptr) return {};
  return view(tensors_.required(name, tensor, Access::kWrite), types, axes, true);
}

Operand OperandReader::view(const Tensor& tensor, TypeList types, ExpectedAxes axes,
                            bool batch_broadcasts) const {
  tensor.expect_type(types);
  Operand result{tensor.data, {}, {}, tensor.type, true, tensor.elements() == 0};
  const int inner = static_cast<int>(axes.size());
  if (tensor.rank > batch_rank_ + inner) fail_shape(tensor, axes, batch_broadcasts);
  int own = tensor.rank;
  const auto match_next_axis = [&](i64 size, bool broadcasts) -> i64 {
    --own;
    const bool fits =
        own < 0 ? broadcasts : tensor.size[own] == size || (broadcasts && tensor.size[own] == 1);
    if (!fits) fail_shape(tensor, axes, batch_broadcasts);
    return own < 0 ? 0 : tensor.stride[own];
  };
  for (int axis = inner - 1; axis >= 0; --axis) {
    result.stride[axis] = match_next_axis(axes.begin()[axis].size, axes.begin()[axis].broadcasts);
  }
  for (int axis = kMaxBatchAxes - 1; axis >= kMaxBatchAxes - batch_rank_; --axis) {
    result.batch_stride[axis] = match_next_axis(batch_.size[axis], batch_broadcasts);
  }
  return result;
}

void OperandReader::fail_shape(const Tensor& tensor, ExpectedAxes axes,
                               bool batch_broadcasts) const {
  std::vector<i64> full(std::end(batch_.size) - batch_rank_, std::end(batch_.size));
  std::string labels = "B";
  bool all_broadcast = batch_broadcasts;
  for (const ExpectedAxis& axis : axes) {
    full.push_back(axis.size);
    labels += concat(", ", axis.label);
    all_broadcast &= axis.broadcasts;
  }
  fail_value(tensor.name, " has shape ", shape_text(tensor.shape()), "; expected ",
             all_broadcast ? "one that broadcasts to (" : "(", labels, ") = ", shape_text(full),
             batch_broadcasts && !all_broadcast ? ", where B may broadcast" : "");
}

int checked_extent(const Tensor& tensor, int from_end, const char* what, i64 least, i64 most) {
  if (tensor.rank < 3) {
    fail_value(tensor.name, " has shape ", shape_text(tensor.shape()),
               "; expected at least 3 axes");
  }
  const i64 size = tensor.size[tensor.rank - from_end];
  if (size < least || size > most) {
    fail_value(tensor.name, " has shape ", shape_text(tensor.shape()), ", so its ", what, " is ",
               size, "; expected ", least, " to ", most);
  }
  return static_cast<int>(size);
}

}  // namespace trueattn
