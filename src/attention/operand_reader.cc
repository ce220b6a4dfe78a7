#include "attention/operand_reader.h"

#include <algorithm>
#include <vector>

#include "attention/extents.h"

namespace trueattn {
namespace {

// Such an axis may have size 1, or be absent if all before it are.
bool broadcasts(char axis) { return axis >= 'a'; }

std::string labels(std::string_view axes) {
  std::string text = "(B";
  for (const char axis : axes)
    text += concat(", ", broadcasts(axis) ? static_cast<char>(axis - 'a' + 'A') : axis);
  return text + ")";
}

}  // namespace

OperandReader::OperandReader(TensorReader& tensors, Problem& sizes, const Tensor& leader,
                             std::string_view axes)
    : tensors_(tensors), sizes_(sizes), batch_rank_(leader.rank - 3) {
  if (batch_rank_ < 0 || batch_rank_ > kMaxBatchAxes) {
    fail_value(leader.name, " has shape ", shape_text(leader.shape()), "; expected ", labels(axes),
               " with at most ", kMaxBatchAxes, " batch axes B");
  }
  sizes.batch = {{1, 1, 1, 1}};
  std::copy_n(leader.size.begin(), batch_rank_, std::end(sizes.batch.size) - batch_rank_);
}

Operand OperandReader::view(const Tensor& tensor, TypeList types, std::string_view axes,
                            Batch batch) const {
  tensor.expect_type(types);
  Operand result{tensor.data, {}, {}, tensor.type, true, tensor.elements() == 0};
  const int inner = static_cast<int>(axes.size());
  if (tensor.rank > batch_rank_ + inner) fail_shape(tensor, axes, batch);
  int own = tensor.rank;
  const auto match_next_axis = [&](i64 size, bool may_broadcast) -> i64 {
    --own;
    const bool fits = own < 0
                          ? may_broadcast
                          : tensor.size[own] == size || (may_broadcast && tensor.size[own] == 1);
    if (!fits) fail_shape(tensor, axes, batch);
    return own < 0 ? 0 : tensor.stride[own];
  };
  for (int axis = inner - 1; axis >= 0; --axis) {
    result.stride[axis] = match_next_axis(axis_size(sizes_, axes[axis]), broadcasts(axes[axis]));
  }
  for (int axis = kMaxBatchAxes - 1; axis >= kMaxBatchAxes - batch_rank_; --axis) {
    result.batch_stride[axis] =
        match_next_axis(sizes_.batch.size[axis], batch == Batch::kBroadcasts);
  }
  return result;
}

void OperandReader::fail_shape(const Tensor& tensor, std::string_view axes, Batch batch) const {
  std::vector<i64> full(std::end(sizes_.batch.size) - batch_rank_, std::end(sizes_.batch.size));
  for (const char axis : axes) full.push_back(axis_size(sizes_, axis));
  const bool batch_broadcasts = batch == Batch::kBroadcasts;
  const bool all_broadcast = batch_broadcasts && std::ranges::all_of(axes, broadcasts);
  fail_value(tensor.name, " has shape ", shape_text(tensor.shape()), "; expected ",
             all_broadcast ? "one that broadcasts to " : "", labels(axes), " = ", shape_text(full),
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
