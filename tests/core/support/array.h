// A host array of any type and layout, for building test problems.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "formulas/scalar.h"
#include "trueattn.h"

namespace trueattn::testing {

using Shape = std::vector<int64_t>;

enum class Layout {
  kDense,
  kSwapped,     // The two axes before the last change places in memory, as in (B, H, T, D).
  kTransposed,  // The last axis is not the innermost.
  kUnaligned,   // Rows start on odd elements, with gaps between them.
  kInnermost,   // The third axis from the end is innermost, like the heads of T5's bias.
  kReversed,    // Negative strides.
};

// All storage starts as 0xff bytes, a NaN in every float type, so a stray read shows.
struct Array {
  DType type = DType::kFloat32;
  Shape shape, strides;
  int64_t start = 0;  // The place of the first element in the storage.
  std::vector<uint8_t> storage;

  Array() = default;
  Array(DType type, Shape shape, Layout layout = Layout::kDense);

  int64_t size() const;
  // `index` may have more axes than the array, which then broadcasts.
  int64_t place(const Shape& index) const;
  double get(const Shape& index) const;
  int64_t get_integer(const Shape& index) const;
  void set(const Shape& index, double value);
  void set_integer(const Shape& index, int64_t value);
  Array& fill(const std::function<double(const Shape&)>& value);
  std::vector<double> values() const;  // In row-major order.

  // Whether every byte outside the elements is still 0xff.
  bool gaps_are_untouched() const;
  // Points into this array's shape and strides, and at a copy of the storage that starts at `base`.
  trueattn_tensor view(void* base, trueattn_device device = {TRUEATTN_CPU, 0}) const;
};

Array array_of(DType type, const Shape& shape, const std::vector<double>& values);
void for_each_index(const Shape& shape, const std::function<void(const Shape&)>& visit);
Shape operator+(Shape left, const Shape& right);  // Concatenates.
std::string describe(const Array& array);

}  // namespace trueattn::testing
