#include "support/array.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <sstream>
#include <utility>

namespace trueattn::testing {
namespace {

constexpr uint8_t kPoison = 0xff;

bool is_float(DType type) { return type <= DType::kFloat64; }

// The axes from the innermost in memory to the outermost.
std::vector<int> memory_order(int rank, Layout layout) {
  std::vector<int> order(rank);
  std::iota(order.rbegin(), order.rend(), 0);
  if (layout == Layout::kTransposed && rank >= 2) std::swap(order[0], order[1]);
  if (layout == Layout::kSwapped && rank >= 3) std::swap(order[1], order[2]);
  if (layout == Layout::kInnermost && rank >= 3) {
    std::rotate(order.begin(), order.begin() + 2, order.begin() + 3);
  }
  return order;
}

}  // namespace

Array::Array(DType type, Shape shape, Layout layout)
    : type(type), shape(std::move(shape)), strides(this->shape.size()) {
  int64_t step = 1;
  int64_t gap = layout == Layout::kUnaligned ? 3 : 0;
  for (const int axis : memory_order(static_cast<int>(strides.size()), layout)) {
    const int64_t length = std::max<int64_t>(this->shape[axis], 1);
    strides[axis] = layout == Layout::kReversed ? -step : step;
    step = step * length + std::exchange(gap, 0);
  }
  if (layout == Layout::kReversed) start = step - 1;
  if (layout == Layout::kUnaligned && !strides.empty()) start = 1;
  storage.assign(size() == 0 ? 0 : step * size_of(type), kPoison);
}

int64_t Array::size() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}

int64_t Array::place(const Shape& index) const {
  int64_t result = start;
  const size_t skipped = index.size() - shape.size();
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) result += index[skipped + axis] * strides[axis];
  }
  return result;
}

double Array::get(const Shape& index) const {
  if (!is_float(type)) return static_cast<double>(get_integer(index));
  return load_real<double>(storage.data(), type, place(index));
}

int64_t Array::get_integer(const Shape& index) const {
  if (type == DType::kBool) return storage[place(index)];
  return load_integer(storage.data(), type, place(index));
}

void Array::set(const Shape& index, double value) {
  if (!is_float(type)) return set_integer(index, static_cast<int64_t>(value));
  store_real(storage.data(), type, place(index), value);
}

void Array::set_integer(const Shape& index, int64_t value) {
  std::memcpy(&storage[place(index) * size_of(type)], &value, size_of(type));
}

Array& Array::fill(const std::function<double(const Shape&)>& value) {
  for_each_index(shape, [&](const Shape& index) { set(index, value(index)); });
  return *this;
}

std::vector<double> Array::values() const {
  std::vector<double> result;
  result.reserve(size());
  for_each_index(shape, [&](const Shape& index) { result.push_back(get(index)); });
  return result;
}

bool Array::gaps_are_untouched() const {
  if (static_cast<int64_t>(storage.size()) == size() * size_of(type)) return true;
  std::vector<uint8_t> rest = storage;
  for_each_index(shape, [&](const Shape& index) {
    std::fill_n(&rest[place(index) * size_of(type)], size_of(type), kPoison);
  });
  return std::ranges::all_of(rest, [](uint8_t byte) { return byte == kPoison; });
}

trueattn_tensor Array::view(void* base, trueattn_device device) const {
  constexpr std::array<uint8_t, 9> kCodes = {TRUEATTN_BFLOAT, TRUEATTN_FLOAT, TRUEATTN_FLOAT,
                                             TRUEATTN_FLOAT,  TRUEATTN_INT,   TRUEATTN_INT,
                                             TRUEATTN_UINT,   TRUEATTN_UINT,  TRUEATTN_BOOL};
  const trueattn_dtype dtype = {kCodes[static_cast<int>(type)],
                                static_cast<uint8_t>(8 * size_of(type)), 1};
  return {base,         device,         static_cast<int32_t>(shape.size()),          dtype,
          shape.data(), strides.data(), static_cast<uint64_t>(start * size_of(type))};
}

Array array_of(DType type, const Shape& shape, const std::vector<double>& values) {
  size_t next = 0;
  return Array(type, shape).fill([&](const Shape&) { return values.at(next++); });
}

void for_each_index(const Shape& shape, const std::function<void(const Shape&)>& visit) {
  if (std::ranges::count(shape, 0) > 0) return;
  Shape index(shape.size(), 0);
  for (size_t carried = 0; carried <= shape.size();) {
    visit(index);
    for (carried = 1; carried <= shape.size(); ++carried) {
      const size_t axis = shape.size() - carried;
      if (++index[axis] < shape[axis]) break;
      index[axis] = 0;
    }
  }
}

Shape operator+(Shape left, const Shape& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

std::string describe(const Array& array) {
  constexpr std::array<const char*, 9> kNames = {"bf16", "f16", "f32", "f64", "i32",
                                                 "i64",  "u32", "u64", "bool"};
  std::ostringstream text;
  text << kNames[static_cast<int>(array.type)] << "[";
  for (const int64_t size : array.shape) text << size << " ";
  text << "by";
  for (const int64_t stride : array.strides) text << " " << stride;
  text << "]";
  return text.str();
}

}  // namespace trueattn::testing
