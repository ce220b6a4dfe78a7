#pragma once

#include "formulas/scalar.h"

namespace trueattn::cpu {

constexpr int kCacheLine = 64;

// A run of elements of an operand.
struct Line {
  char* data;
  DType type;
  i64 stride;

  char* at(i64 index) const { return data + index * stride * size_of(type); }
  Line from(i64 index) const { return {at(index), type, stride}; }

  template <class Real>
  Real get(i64 index = 0) const {
    return load_real<Real>(data, type, index * stride);
  }

  template <class Real>
  void set(i64 index, Real x) const {
    store_real(data, type, index * stride, x);
  }
};

}  // namespace trueattn::cpu
