// What the generated source of score and mask functions calls. plans/attention/functions writes it.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "formulas/functions/exact_sum.h"
#include "formulas/functions/indices.h"
#include "formulas/functions/ranges.h"

namespace trueattn::cuda {

namespace op = operations;

// The operations on reals that the math library lacks.
namespace real_op {

template <class Real>
TRUEATTN_DEVICE Real rsqrt(Real x) {
  return 1 / ptx::sqrt(x);
}

template <class Real>
TRUEATTN_DEVICE Real sigmoid(Real x) {
  return 1 / (1 + ptx::exp(-x));
}

template <class Real>
TRUEATTN_DEVICE Real trunc_divide(Real x, Real y) {
  return ptx::trunc(x / y);
}

template <class Real>
TRUEATTN_DEVICE Real floor_remainder(Real x, Real y) {
  return op::floored(ptx::fmod(x, y), y);
}

template <class Real>
TRUEATTN_DEVICE Real floor_divide(Real x, Real y) {
  return y == 0 ? x / y : ptx::round((x - floor_remainder(x, y)) / y);
}

}  // namespace real_op

template <class Real>
TRUEATTN_DEVICE void add_exactly(void* sums, i64 index, Real x) {
  static_cast<ExactSum<Real>*>(sums)[index].add(
      x, [](i64* digit, i64 term) { ptx::add_to(digit, term); });
}

// A derivative, and for a load its element in the real tables, or -1.
template <class Real>
struct ShareTerm {
  Real value;
  i64 element;
};

// A pair of tokens, within the entry's. `word` arguments name the numbers that the source leaves
// open, so that new ones compile nothing.
template <class RealType>
struct FunctionPoint {
  using Real = RealType;

  const Problem& p;
  const Entry& b;
  int head, query, key;
  Real score;

  TRUEATTN_DEVICE functions::Indices indices() const { return {p, b}; }

  template <class T = i64>
  TRUEATTN_DEVICE T number(int word) const {
    return ptx::load_constant(reinterpret_cast<const T*>(p.functions.compiled.memory + 8 * word));
  }

  template <class T>
  TRUEATTN_DEVICE T* in_array(int word, functions::Axes axes) const {
    return reinterpret_cast<T*>(p.functions.compiled.memory + number(word)) +
           functions::Layout(p, axes).of(p, b)(head, query, key);
  }

  template <class T>
  TRUEATTN_DEVICE T read(int word, functions::Axes axes) const {
    return ptx::load_constant(in_array<const T>(word, axes));
  }

  TRUEATTN_DEVICE Real gradient(int word, functions::Axes axes) const {
    if ((axes & functions::kPair) == functions::kPair) return read<Real>(word, axes);
    return static_cast<Real>(in_array<const ExactSum<Real>>(word, axes)->value());
  }

  // A table has three words: its start, rows and columns.
  TRUEATTN_DEVICE i64 element(int word, u32 row, u32 column) const {
    const u32 columns = number<u32>(word + 2);
    return row < number<u32>(word + 1) && column < columns ? number(word) + (row * columns + column)
                                                           : -1;
  }

  // A tangent of the real tables has six words: its address, batch strides and stride.
  TRUEATTN_DEVICE Operand tangent(int word) const {
    Operand tables = p.real_tables;
    tables.data = bits_as<void*>(number(word));
    for (int axis = 0; axis < kMaxBatchAxes; ++axis)
      tables.batch_stride[axis] = number(word + 1 + axis);
    tables.stride[0] = number(word + 1 + kMaxBatchAxes);
    return tables;
  }

  template <class T, DType Type>
  TRUEATTN_DEVICE T load(const Operand& tables, int word, u32 row, u32 column) const {
    const i64 element = this->element(word, row, column);
    if (element < 0) return static_cast<T>(op::kIsReal<T> ? bits_as<float>(0x7fc00000) : 0);
    const auto stored = [&]<class Stored>(Stored) {
      return ptx::load_constant(static_cast<const Stored*>(tables.data) +
                                tables.offset(b, element));
    };
    if constexpr (Type == DType::kBool) return stored(u8{}) != 0 ? 1 : 0;
    if constexpr (Type == DType::kInt32) return stored(0);
    if constexpr (Type == DType::kInt64) return static_cast<T>(stored(i64{}));
    if constexpr (Type == DType::kBFloat16) return bfloat16_to_float(stored(u16{}));
    if constexpr (Type == DType::kFloat16) return ptx::unpack_low<Type>(stored(u16{}));
    if constexpr (Type == DType::kFloat32) return stored(0.0F);
    if constexpr (Type == DType::kFloat64) return static_cast<T>(stored(0.0));
  }
};

// A token past the entry's end is like its last.
template <class Real>
TRUEATTN_DEVICE FunctionPoint<Real> point_near(const Problem& p, const Entry& b, int head,
                                               int query, int key, Real score = 0) {
  return {p, b, head, lesser(query, b.queries.count - 1), lesser(key, b.keys.count - 1), score};
}

}  // namespace trueattn::cuda
