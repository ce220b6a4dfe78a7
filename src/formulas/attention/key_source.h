// Where the keys that a query head reads lie in k and v, and so in their gradients. Every kernel
// finds them here.
#pragma once

#include "formulas/attention/problem.h"

namespace trueattn {

struct KeySource {
  BatchIndex entry;
  int head;  // The key head.

  TRUEATTN_INLINE KeySource(const Problem& p, const BatchIndex& b, int query_head)
      : entry(b), head(query_head / p.group_size()) {}

  // Of a key's first element, in elements. The later keys follow at the operand's first stride.
  TRUEATTN_INLINE i64 offset(const Operand& x, int key = 0) const {
    return x.offset(entry, key, head);
  }

  template <class T>
  TRUEATTN_INLINE T* row(const Operand& x, int key = 0) const {
    return static_cast<T*>(x.data) + offset(x, key);
  }
};

}  // namespace trueattn
