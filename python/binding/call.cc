#include "call.h"

#include <nanobind/stl/string_view.h>

#include <memory>
#include <string>
#include <string_view>

namespace trueattn::python {
namespace {

// DLPack's DLPackExchangeAPI, major version 1. It lends a tensor's description without allocating.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeApi* older;
  std::array<void*, 3> functions_for_owned_tensors;
  int (*borrow_tensor)(void* object, trueattn_tensor* tensor);
};

const ExchangeApi& find_exchange_api(const char* name, nb::handle array) {
  const nb::object capsule = nb::getattr(array.type(), "__dlpack_c_exchange_api__", nb::none());
  const ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") != 0) {
    api =
        static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api != nullptr && api->major_version != 1) api = api->older;
  if (api == nullptr || api->borrow_tensor == nullptr) {
    nb::raise_type_error("%s is of type %s; expected a tensor", name, nb::inst_name(array).c_str());
  }
  return *api;
}

// Calls `object.method()`. Unlike `attr`, this builds no bound method.
nb::object call_method(nb::handle object, PyObject* method) {
  PyObject* self = object.ptr();
  PyObject* result = PyObject_VectorcallMethod(method, &self, 1, nullptr);
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// PyTorch lets a storage shrink under its views, as FSDP does to free parameters.
void expect_within_storage(const char* name, nb::handle array, const trueattn_tensor& tensor) {
  static PyObject* const storage_offset = PyUnicode_InternFromString("storage_offset");
  static PyObject* const untyped_storage = PyUnicode_InternFromString("untyped_storage");
  static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
  int64_t last = 0;
  int64_t dense = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    if (tensor.shape[axis] == 0) return;
    last += (tensor.shape[axis] - 1) * (tensor.strides != nullptr ? tensor.strides[axis] : dense);
    dense *= tensor.shape[axis];
  }
  last += nb::cast<int64_t>(call_method(array, storage_offset));
  const size_t needed = static_cast<size_t>(last + 1) * (tensor.dtype.bits / 8);
  const auto held = nb::cast<size_t>(call_method(call_method(array, untyped_storage), nbytes));
  if (needed <= held) return;
  PyErr_Format(PyExc_ValueError,
               "%s has a storage of %zu bytes; expected the %zu that its view reaches. Was the "
               "storage freed or resized?",
               name, held, needed);
  throw nb::python_error();
}

trueattn_dtype dtype_named(const char* argument, std::string_view name) {
  struct NamedType {
    std::string_view name;
    uint8_t code;
    uint8_t bits;
  };
  static constexpr std::array<NamedType, 13> kTypes{{{"bfloat16", TRUEATTN_BFLOAT, 16},
                                                     {"float16", TRUEATTN_FLOAT, 16},
                                                     {"float32", TRUEATTN_FLOAT, 32},
                                                     {"float64", TRUEATTN_FLOAT, 64},
                                                     {"bool", TRUEATTN_BOOL, 8},
                                                     {"int8", TRUEATTN_INT, 8},
                                                     {"int16", TRUEATTN_INT, 16},
                                                     {"int32", TRUEATTN_INT, 32},
                                                     {"int64", TRUEATTN_INT, 64},
                                                     {"uint8", TRUEATTN_UINT, 8},
                                                     {"uint16", TRUEATTN_UINT, 16},
                                                     {"uint32", TRUEATTN_UINT, 32},
                                                     {"uint64", TRUEATTN_UINT, 64}}};
  for (const NamedType& type : kTypes) {
    if (type.name == name) return {type.code, type.bits, 1};
  }
  nb::raise_type_error(
      "%s has type %s; expected bfloat16, float16, float32, float64, an integer type or bool",
      argument, std::string(name).c_str());
}

void* address_of(nb::handle integer) {
  void* address = PyLong_AsVoidPtr(integer.ptr());
  if (address == nullptr && PyErr_Occurred() != nullptr) throw nb::python_error();
  return address;
}

PyObject* exception_for(trueattn_status status) {
  switch (status) {
    case TRUEATTN_INVALID_VALUE:
      return PyExc_ValueError;
    case TRUEATTN_INVALID_TYPE:
      return PyExc_TypeError;
    case TRUEATTN_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

}  // namespace

void raise_on_failure(trueattn_status status) {
  if (status == TRUEATTN_OK) return;
  // Unlike PyErr_SetString, this survives a compiler log that is not UTF-8.
  PyErr_Format(exception_for(status), "%s", trueattn_last_error());
  throw nb::python_error();
}

const trueattn_tensor* Tensors::add(const char* name, nb::handle array) {
  const trueattn_tensor* tensor = add_new(name, array);
  if (tensor != nullptr && !nb::isinstance<nb::tuple>(array)) {
    expect_within_storage(name, array, *tensor);
  }
  return tensor;
}

const trueattn_tensor* Tensors::add_new(const char* name, nb::handle array) {
  if (array.is_none()) return nullptr;
  trueattn_tensor& tensor =
      count_ < tensors_.size() ? tensors_[count_++] : further_tensors_.emplace_front();
  tensor = {};
  if (nb::isinstance<nb::tuple>(array)) {
    read_layout(name, array, tensor);
  } else if (find_exchange_api(name, array).borrow_tensor(array.ptr(), &tensor) != 0) {
    nb::python_error cause;
    nb::raise_from(cause, PyExc_TypeError,
                   "%s cannot be read; expected a dense tensor of a supported type and device",
                   name);
  }
  return &tensor;
}

const int64_t* Tensors::keep(nb::handle integers) {
  std::vector<int64_t>& kept = integers_.emplace_front();
  for (const nb::handle integer : integers) kept.push_back(nb::cast<int64_t>(integer));
  return kept.data();
}

void Tensors::read(nb::handle integers, trueattn_expressions& field) {
  const size_t count = nb::len(integers);
  if (count == 0) return;
  if (count % 4 != 0) throw nb::value_error("expected four integers for each expression");
  expressions_.resize(count / 4);
  const nb::tuple all(integers);
  for (size_t n = 0; n < count; ++n) {
    trueattn_expression& x = expressions_[n / 4];
    (n % 4 == 0 ? x.operation : x.operands[n % 4 - 1]) = nb::cast<int64_t>(all[n]);
  }
  field = {expressions_.data(), std::ssize(expressions_)};
}

void Tensors::read(nb::handle reals, trueattn_constants& field) {
  if (nb::len(reals) == 0) return;
  for (const nb::handle real : reals) constants_.push_back(nb::cast<double>(real));
  field = {constants_.data(), std::ssize(constants_)};
}

void Tensors::read_layout(const char* name, nb::handle layout, trueattn_tensor& tensor) {
  const nb::object shape = layout.attr("shape");
  const nb::object strides = layout.attr("strides");
  const nb::object device = layout.attr("device");
  const nb::object dtype = layout.attr("dtype");
  tensor.dtype = dtype_named(name, nb::cast<std::string_view>(dtype));
  tensor.ndim = static_cast<int32_t>(nb::len(shape));
  tensor.shape = keep(shape);
  if (!strides.is_none()) {
    if (nb::len(strides) != nb::len(shape)) throw nb::value_error("expected one stride an axis");
    tensor.strides = keep(strides);
  }
  tensor.device = {nb::cast<int32_t>(device[0]), nb::cast<int32_t>(device[1])};
  tensor.data = address_of(nb::getattr(layout, "address"));
}

Context::Context(const nb::tuple& context) {
  if (context.size() != 3 && context.size() != 4) {
    throw nb::value_error("expected (stream, threads, allocate) and perhaps flags");
  }
  context_.stream = address_of(context[0]);
  context_.threads = nb::cast<int64_t>(context[1]);
  allocate_ = context[2];
  if (context.size() == 4) context_.flags = nb::cast<uint64_t>(context[3]);
}

void Context::allocate_workspace(size_t bytes) {
  if (bytes == 0) return;
  if (is_on_cpu() && bytes <= kKeptBytes) {
    thread_local const auto kept = std::make_unique_for_overwrite<std::array<char, kKeptBytes>>();
    context_.workspace = kept->data();
    context_.workspace_bytes = bytes;
    return;
  }
  workspace_ = allocate_(bytes);
  Tensors tensors;
  const trueattn_tensor* workspace = tensors.add_new("workspace", workspace_);
  if (workspace == nullptr) throw nb::type_error("allocate returned None");
  context_.workspace = static_cast<char*>(workspace->data) + workspace->byte_offset;
  context_.workspace_bytes = bytes;
}

}  // namespace trueattn::python
