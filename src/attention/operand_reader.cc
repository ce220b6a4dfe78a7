#include "attention/operand_reader.h"

#include <algorithm>
#include <vector>

#include "attention/extents.h"

namespace trueattn {
namespace {

// Such an axis may have size 1, or be absent if all before it are.
bool broadcasts(char axis) { return axis >= 'a'; }

std::string labels(std::string_view axes, bool has_sequence_axis = false) {
  std::string text = has_sequence_axis ? "(B, N" : "(B";
  for (const char axis : axes) {
    text += axis == 'M'   ? ", N + 1"
            : axis == 'Y' ? ", pages"
            : axis == 'Z'
                ? ", page size"
                : concat(", ", broadcasts(axis) ? static_cast<char>(axis - 'a' + 'A') : axis);
  }
  return text + ")";
}

}  // namespace

OperandReader::OperandReader(TensorReader& tensors, Problem& sizes, const Tensor& leader,
                             std::string_view axes, const trueattn_tensor* q_starts)
    : tensors_(tensors), sizes_(sizes), batch_rank_(leader.rank - 3) {
  sizes.packed = q_starts != nullptr;
  const int most_axes = kMaxBatchAxes - (sizes.packed ? 1 : 0);
  if (batch_rank_ < 0 || batch_rank_ > most_axes) {
    fail_value(leader.name, " has shape ", shape_text(leader.shape()), "; expected ", labels(axes),
               " with at most ", most_axes, " batch axes B");
  }
  sizes.batch = {{1, 1, 1, 1}};
  std::copy_n(leader.size.begin(), batch_rank_, sizes.batch.size + most_axes - batch_rank_);
  if (!sizes.packed) return;
  const Tensor starts = tensors.required("q_starts", q_starts);
  const i64 count = starts.rank == 0 ? 0 : starts.size[starts.rank - 1];
  if (count < 1 || count > kMaxLength) {
    fail_value("q_starts has shape ", shape_text(starts.shape()),
               "; expected N + 1 cumulative counts on its last axis, with N below ", kMaxLength);
  }
  sizes.batch.size[most_axes] = count - 1;
}

bool OperandReader::has_sequence_axis(std::string_view axes) const {
  return sizes_.packed && packing_of(sizes_, axes) == Packing::kNone &&
         axes.find_first_of("MY") == axes.npos;
}

std::array<i64, 4> OperandReader::match(const Tensor& tensor, std::string_view axes, Batch batch,
                                        Operand& result) const {
  int own = tensor.rank;
  const auto match_next_axis = [&](i64 size, bool may_broadcast) -> i64 {
    --own;
    const bool fits = own < 0
                          ? may_broadcast
                          : tensor.size[own] == size || (may_broadcast && tensor.size[own] == 1);
    if (!fits) fail_shape(tensor, axes, batch);
    return own < 0 ? 0 : tensor.stride[own];
  };
  std::array<i64, 4> strides{};
  for (int axis = static_cast<int>(axes.size()) - 1; axis >= 0; --axis) {
    strides[axis] = match_next_axis(axis_size(sizes_, axes[axis]), broadcasts(axes[axis]));
  }
  const int end = kMaxBatchAxes - (sizes_.packed ? 1 : 0);
  for (int axis = has_sequence_axis(axes) ? end : end - 1; axis >= end - batch_rank_; --axis) {
    result.batch_stride[axis] =
        match_next_axis(sizes_.batch.size[axis], batch == Batch::kBroadcasts);
  }
  if (own > 0) fail_shape(tensor, axes, batch);
  return strides;
}

Operand OperandReader::view(const Tensor& tensor, TypeList types, std::string_view axes,
                            Batch batch) const {
  tensor.expect_type(types);
  Operand result{tensor.data, {}, {}, tensor.type, true, tensor.elements() == 0};
  std::copy_n(match(tensor, axes, batch, result).begin(), 3, result.stride);
  set_packing(result, sizes_, axes);
  return result;
}

Operand OperandReader::view_pages(const Tensor& tensor, TypeList types, char head_size,
                                  i64& page_stride) const {
  tensor.expect_type(types);
  Operand result{tensor.data, {}, {}, tensor.type, true, tensor.elements() == 0};
  const auto strides = match(tensor, std::string("YZG") + head_size, Batch::kBroadcasts, result);
  page_stride = strides[0];
  std::copy_n(strides.begin() + 1, 3, result.stride);
  return result;
}

void OperandReader::fail_shape(const Tensor& tensor, std::string_view axes, Batch batch) const {
  const i64* const end = std::end(sizes_.batch.size) - (sizes_.packed ? 1 : 0);
  std::vector<i64> full(end - batch_rank_, has_sequence_axis(axes) ? end + 1 : end);
  for (const char axis : axes) full.push_back(axis_size(sizes_, axis));
  const bool batch_broadcasts = batch == Batch::kBroadcasts;
  const bool all_broadcast = batch_broadcasts && std::ranges::all_of(axes, broadcasts);
  fail_value(tensor.name, " has shape ", shape_text(tensor.shape()), "; expected ",
             all_broadcast ? "one that broadcasts to " : "", labels(axes, has_sequence_axis(axes)),
             " = ", shape_text(full),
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
