#include "base/arguments.h"

#include <algorithm>
#include <cstring>

namespace trueattn {
namespace {

// Far beyond any struct of ours: a larger size is an uninitialised field.
constexpr size_t kMaxStructSize = 4096;

struct TypeEntry {
  DType type;
  int code;
  const char* name;
};

constexpr std::array<TypeEntry, 9> kTypes = {{
    {DType::kBFloat16, TRUEATTN_BFLOAT, "bfloat16"},
    {DType::kFloat16, TRUEATTN_FLOAT, "float16"},
    {DType::kFloat32, TRUEATTN_FLOAT, "float32"},
    {DType::kFloat64, TRUEATTN_FLOAT, "float64"},
    {DType::kInt32, TRUEATTN_INT, "int32"},
    {DType::kInt64, TRUEATTN_INT, "int64"},
    {DType::kUInt32, TRUEATTN_UINT, "uint32"},
    {DType::kUInt64, TRUEATTN_UINT, "uint64"},
    {DType::kBool, TRUEATTN_BOOL, "bool"},
}};

std::string foreign_type_name(trueattn_dtype dtype) {
  constexpr std::array<const char*, 7> kKinds = {"int",    "uint",    "float", "opaque",
                                                 "bfloat", "complex", "bool"};
  // DLPack gives each layout of float8, float6 and float4 a code of its own.
  constexpr int kLastSmallFloat = 17;
  const int bits = dtype.bits;
  std::string name = concat("code ", int{dtype.code}, " of ", bits, " bits");
  if (dtype.code <= kLastSmallFloat)
    name = concat(dtype.code < kKinds.size() ? kKinds[dtype.code] : "float", bits);
  return dtype.lanes == 1 ? name : concat(name, " with ", dtype.lanes, " lanes");
}

DType read_type(const char* name, trueattn_dtype dtype) {
  for (const TypeEntry& entry : kTypes) {
    if (entry.code == dtype.code && 8 * size_of(entry.type) == dtype.bits && dtype.lanes == 1) {
      return entry.type;
    }
  }
  fail(TRUEATTN_INVALID_TYPE, name, " has type ", foreign_type_name(dtype),
       "; expected bfloat16, float16, float32 or float64 for values, int32 or int64 for indices, "
       "or bool for a mask");
}

std::string device_text(trueattn_device device) {
  return device.type == TRUEATTN_CPU ? "cpu" : concat("cuda:", device.id);
}

void read_layout(const trueattn_tensor& from, Tensor& to) {
  if (from.ndim < 0 || from.ndim > kMaxRank) {
    fail_value(to.name, " has ", from.ndim, " axes; expected 0 to ", kMaxRank);
  }
  if (from.ndim > 0 && from.shape == nullptr) {
    fail_value(to.name, " has a NULL shape; expected ", from.ndim, " sizes");
  }
  to.rank = from.ndim;
  std::copy_n(from.shape, to.rank, to.size.begin());
  i64 dense = 1;
  i64 reach = 0;
  bool overflow = false;
  for (int axis = to.rank - 1; axis >= 0; --axis) {
    const i64 size = to.size[axis];
    if (size < 0)
      fail_value(to.name, " has shape ", shape_text(to.shape()), "; expected sizes >= 0");
    const i64 stride = from.strides == nullptr ? dense : from.strides[axis];
    to.stride[axis] = size > 1 ? stride : 0;
    i64 step = 0;
    overflow |= __builtin_mul_overflow(to.stride[axis], stride < 0 ? 1 - size : size - 1, &step);
    overflow |= __builtin_add_overflow(reach, step, &reach);
    overflow |= __builtin_mul_overflow(dense, greater<i64>(size, 1), &dense);
  }
  constexpr i64 kMaxElements = i64{1} << 59;
  if (overflow || reach > kMaxElements || dense > kMaxElements) {
    fail_value(to.name, " has shape ", shape_text(to.shape()), " and strides ",
               shape_text({to.stride.data(), to.shape().size()}),
               "; expected an extent below 2^59 elements");
  }
}

// Each axis must step over all axes of smaller stride, or two threads could write one element.
void expect_no_overlap(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.size[axis] <= 1) continue;
    const i64 stride = std::abs(tensor.stride[axis]);
    i64 reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      const i64 other_stride = std::abs(tensor.stride[other]);
      if (other != axis && other_stride <= stride) reach += other_stride * (tensor.size[other] - 1);
    }
    if (stride <= reach) {
      fail_value(tensor.name, " has shape ", shape_text(tensor.shape()), " and strides ",
                 shape_text({tensor.stride.data(), tensor.shape().size()}),
                 "; expected an output whose elements do not overlap");
    }
  }
}

void* read_data(const trueattn_tensor& from, const Tensor& tensor) {
  if (from.data == nullptr) {
    fail_value(tensor.name, " has NULL data; expected ", tensor.elements(), " elements");
  }
  if ((reinterpret_cast<uintptr_t>(from.data) + from.byte_offset) % size_of(tensor.type) != 0) {
    fail_value(tensor.name, " starts at ", from.data, " + ", from.byte_offset,
               "; expected a multiple of ", size_of(tensor.type), " bytes");
  }
  return static_cast<char*>(from.data) + from.byte_offset;
}

}  // namespace

void copy_sized_struct(const char* name, const void* from, void* to, size_t size,
                       size_t first_size) {
  if (from == nullptr) fail_value(name, " is NULL; expected a struct");
  size_t given = 0;
  std::memcpy(&given, from, sizeof given);
  if (given < first_size || given > kMaxStructSize) {
    fail_value(name, ".struct_size is ", given, "; expected the struct's size, ", size);
  }
  const auto* bytes = static_cast<const char*>(from);
  if (given > size && std::any_of(bytes + size, bytes + given, [](char c) { return c != 0; })) {
    fail_value(name, ".struct_size is ", given, " and fields past byte ", size,
               " are set; expected only the fields of trueattn ", trueattn_version());
  }
  std::memcpy(to, from, lesser(given, size));
}

const char* type_name(DType type) { return kTypes[static_cast<size_t>(type)].name; }

std::string shape_text(std::span<const i64> shape) {
  std::string text;
  for (const i64 size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat("(", text, ")");
}

i64 Tensor::elements() const {
  i64 count = 1;
  for (const i64 length : shape()) count *= length;
  return count;
}

void Tensor::expect_type(TypeList allowed) const {
  if (std::ranges::find(allowed, type) != allowed.end()) return;
  std::string names;
  for (const DType* option = allowed.begin(); option != allowed.end(); ++option) {
    if (std::find(allowed.begin(), option, *option) != option) continue;
    names += concat(names.empty() ? "" : " or ", type_name(*option));
  }
  fail(TRUEATTN_INVALID_TYPE, name, " has type ", type_name(type), "; expected ", names);
}

void Tensor::expect_shape(std::span<const i64> expected) const {
  if (std::ranges::equal(shape(), expected)) return;
  fail_value(name, " has shape ", shape_text(shape()), "; expected ", shape_text(expected));
}

Tensor TensorReader::required(const char* name, const trueattn_tensor* tensor, Access access) {
  if (tensor == nullptr) fail_value(name, " is missing; expected a tensor");
  check_device(name, tensor->device);
  Tensor result{name, nullptr, read_type(name, tensor->dtype), 0, {}, {}};
  read_layout(*tensor, result);
  if (result.elements() == 0) {
    result.stride = {};  // Nothing may be added to its null pointer.
    return result;
  }
  if (access == Access::kWrite) expect_no_overlap(result);
  if (data_ == Data::kNeeded || (data_ == Data::kIfGiven && tensor->data != nullptr))
    result.data = read_data(*tensor, result);
  return result;
}

std::optional<Tensor> TensorReader::optional(const char* name, const trueattn_tensor* tensor,
                                             Access access) {
  if (tensor == nullptr) return std::nullopt;
  return required(name, tensor, access);
}

void TensorReader::check_device(const char* name, trueattn_device device) {
  check_device_is_known(name, device);
  if (device.type == TRUEATTN_CPU) device.id = 0;
  if (first_name_ == nullptr) {
    first_name_ = name;
    device_ = device;
  } else if (device.type != device_.type || device.id != device_.id) {
    fail_value(name, " is on device ", device_text(device), "; expected ", device_text(device_),
               ", like ", first_name_);
  }
}

TensorReader::Data data_needed_in(const trueattn_context* context) {
  const u64 flags = context == nullptr ? 0 : read_struct("context", context).flags;
  return (flags & TRUEATTN_PREPARE_ONLY) != 0 ? TensorReader::Data::kIgnored
                                              : TensorReader::Data::kNeeded;
}

void check_device_is_known(const char* name, trueattn_device device) {
  if (device.type == TRUEATTN_CPU || (device.type == TRUEATTN_CUDA && device.id >= 0)) return;
  fail_value(name, " has device type ", device.type, " and id ", device.id,
             "; expected TRUEATTN_CPU, or TRUEATTN_CUDA with an id >= 0");
}

}  // namespace trueattn
