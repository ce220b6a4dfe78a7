// An XLA custom call's buffers and attributes, as the C ABI's types.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../empty_struct.h"
#include "trueattn/functions.h"
#include "xla/ffi/api/ffi.h"

namespace trueattn::xla {

namespace ffi = ::xla::ffi;

template <class T>
T value_or_throw(ffi::ErrorOr<T> result) {
  if (!result.has_value()) throw std::invalid_argument(result.error().message());
  return std::move(result.value());
}

inline trueattn_dtype dtype_of(ffi::DataType type) {
  const auto bits = static_cast<uint8_t>(8 * ffi::ByteWidth(type));
  switch (type) {
    case ffi::PRED:
      return {TRUEATTN_BOOL, bits, 1};
    case ffi::S32:
    case ffi::S64:
      return {TRUEATTN_INT, bits, 1};
    case ffi::U8:
    case ffi::U32:
    case ffi::U64:
      return {TRUEATTN_UINT, bits, 1};
    case ffi::BF16:
      return {TRUEATTN_BFLOAT, bits, 1};
    case ffi::F16:
    case ffi::F32:
    case ffi::F64:
      return {TRUEATTN_FLOAT, bits, 1};
    default:
      throw std::invalid_argument("a buffer has an element type that trueattn does not take");
  }
}

// The attribute `names` has a word for each operand and then for each result: the C field that it
// fills. Absent tensors thus need no placeholder.
class Call {
 public:
  Call(const ffi::RemainingArgs& operands, const ffi::RemainingRets& results,
       const ffi::Dictionary& attributes, trueattn_device device, void* stream, uint64_t flags)
      : attributes_(attributes), device_(device), stream_(stream), flags_(flags) {
    auto names = attribute<std::string_view>("names");
    tensors_.reserve(operands.size() + results.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      add(names, value_or_throw(operands.get<ffi::AnyBuffer>(index)));
    }
    for (size_t index = 0; index < results.size(); ++index) {
      add(names, *value_or_throw(results.get<ffi::AnyBuffer>(index)));
    }
  }

  // Null if the call has none of that name.
  const trueattn_tensor* tensor(std::string_view name) const {
    const auto found = std::find_if(tensors_.begin(), tensors_.end(),
                                    [&](const auto& named) { return named.first == name; });
    return found == tensors_.end() ? nullptr : &found->second;
  }

  template <class T>
  T attribute(std::string_view name) const {
    return value_or_throw(attributes_.get<T>(name));
  }

  // Each reads a scalar of the operand table. Programs from before the lists do not have them.
  template <class Number>
  void read(std::string_view name, Number& field) const {
    field = static_cast<Number>(
        attribute<std::conditional_t<std::is_integral_v<Number>, int64_t, double>>(name));
  }
  void read(std::string_view name, trueattn_expressions& field) const {
    if (!attributes_.contains(name)) return;
    const auto words = attribute<ffi::Span<const int64_t>>(name);
    field = {reinterpret_cast<const trueattn_expression*>(words.begin()), std::ssize(words) / 4};
  }
  void read(std::string_view name, trueattn_constants& field) const {
    if (!attributes_.contains(name)) return;
    const auto reals = attribute<ffi::Span<const double>>(name);
    field = {reals.begin(), std::ssize(reals)};
  }

  bool on_cpu() const { return device_.type == TRUEATTN_CPU; }

  // The workspace is one of XLA's result buffers, so a captured command buffer owns it.
  trueattn_context context() const {
    auto context = empty_struct<trueattn_context>();
    context.stream = stream_;
    context.flags = flags_;
    const trueattn_tensor* workspace = tensor("workspace");
    if (workspace != nullptr && workspace->ndim == 1) {
      context.workspace = workspace->data;
      context.workspace_bytes = static_cast<size_t>(workspace->shape[0]);
    }
    return context;
  }

 private:
  // Takes the first word off `names`.
  void add(std::string_view& names, const ffi::AnyBuffer& buffer) {
    if (names.empty()) throw std::invalid_argument("the call has more buffers than names");
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    tensors_.emplace_back(name, trueattn_tensor{
                                    .data = buffer.untyped_data(),
                                    .device = device_,
                                    .ndim = static_cast<int32_t>(buffer.dimensions().size()),
                                    .dtype = dtype_of(buffer.element_type()),
                                    .shape = buffer.dimensions().begin(),
                                    .strides = nullptr,
                                    .byte_offset = 0,
                                });
  }

  ffi::Dictionary attributes_;
  trueattn_device device_;
  void* stream_;
  uint64_t flags_;
  std::vector<std::pair<std::string_view, trueattn_tensor>> tensors_;
};

}  // namespace trueattn::xla
