#pragma once

#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

namespace trueattn::cpu {

// Up to kMost elements on the stack. Unlike an array of optionals, it costs nothing to make.
template <class T, size_t kMost>
class InlineVector {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  InlineVector() {}  // NOLINT: = default would let {} zero the storage.

  template <class... Arguments>
  T& emplace_back(Arguments&&... arguments) {
    return *std::construct_at(items_ + size_++, std::forward<Arguments>(arguments)...);
  }

  int size() const { return size_; }
  T& operator[](int i) { return items_[i]; }
  T* begin() { return items_; }
  T* end() { return items_ + size_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }

 private:
  int size_ = 0;
  union {
    T items_[kMost];
  };
};

}  // namespace trueattn::cpu
