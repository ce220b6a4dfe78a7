// The checks that every call's validator is built from: C structs and tensors, read defensively.
#pragma once

#include <array>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>

#include "base/error.h"
#include "base/first_sizes.h"
#include "formulas/scalar.h"

namespace trueattn {

constexpr int kMaxRank = 16;

void copy_sized_struct(const char* name, const void* from, void* to, size_t size,
                       size_t first_size);

// A caller's struct that starts with its size. An older, shorter one gets zeros for the newer
// fields; a longer one is accepted if the fields unknown here are zero.
template <class Struct>
Struct read_struct(const char* name, const Struct* from) {
  Struct result{};
  copy_sized_struct(name, from, &result, sizeof(Struct), first_size(from));
  return result;
}

const char* type_name(DType type);
std::string shape_text(std::span<const i64> shape);

using TypeList = std::initializer_list<DType>;
inline constexpr TypeList kFloatTypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32,
                                         DType::kFloat64};
inline constexpr TypeList kIndexTypes = {DType::kInt32, DType::kInt64};

// A well-formed tensor whose extent in bytes fits 63 bits.
struct Tensor {
  const char* name;
  void* data;
  DType type;
  int rank;
  std::array<i64, kMaxRank> size;
  std::array<i64, kMaxRank> stride;  // In elements; 0 where the size is 1.

  std::span<const i64> shape() const { return {size.data(), static_cast<size_t>(rank)}; }
  i64 elements() const;

  void expect_type(TypeList allowed) const;
  void expect_shape(std::span<const i64> expected) const;
};

enum class Access { kRead, kWrite };

// Reads the tensors of one call, which must share a device.
class TensorReader {
 public:
  // Workspace queries and checks follow no data pointer, so they need none.
  enum class Data { kNeeded, kIgnored, kIfGiven };

  explicit TensorReader(Data data) : data_(data) {}

  Tensor required(const char* name, const trueattn_tensor* tensor, Access access = Access::kRead);
  std::optional<Tensor> optional(const char* name, const trueattn_tensor* tensor,
                                 Access access = Access::kRead);

  // That of the first tensor read.
  trueattn_device device() const { return device_; }

 private:
  void check_device(const char* name, trueattn_device device);

  Data data_;
  const char* first_name_ = nullptr;
  trueattn_device device_{};
};

// What a call in this context needs of its tensors.
TensorReader::Data data_needed_in(const trueattn_context* context);

void check_device_is_known(const char* name, trueattn_device device);

}  // namespace trueattn
