// Where the keys that a query head reads lie in k and v, and so in their gradients. Every kernel
// finds them here.
#pragma once

#include "formulas/attention/problem.h"

namespace trueattn {

struct KeySource {
  Entry entry;
  int head;  // The key head.

  TRUEATTN_INLINE KeySource(const Problem& p, const Entry& b, int query_head)
      : entry(b), head(query_head / p.group_size()) {}

  // Of a key's first element, in elements. The later keys follow at the operand's first stride.
  // For paged keys it leads into page 0, and `PageTable` leads on.
  TRUEATTN_INLINE i64 offset(const Operand& x, int key = 0) const {
    return x.offset(entry, key, head);
  }

  template <class T>
  TRUEATTN_INLINE T* row(const Operand& x, int key = 0) const {
    return static_cast<T*>(x.data) + offset(x, key);
  }
};

// An entry's row of the page table.
class PageTable {
 public:
  PageTable() = default;
  TRUEATTN_INLINE PageTable(const Problem& p, const BatchIndex& b)
      : row_(p.page_table.address(b)) {}

  TRUEATTN_INLINE i64 stored(const Problem& p, int index) const {
    return load_integer(row_, p.page_table.type, index * p.page_table.stride[0]);
  }

  TRUEATTN_INLINE static bool exists(const Problem& p, i64 page) {
    return page >= 0 && page < p.pages.count;
  }

  // Page 0 stands in for one that does not exist, and the entry's result is then replaced by NaN.
  TRUEATTN_INLINE int page(const Problem& p, int index) const {
    const i64 page = stored(p, index);
    return exists(p, page) ? static_cast<int>(page) : 0;
  }

 private:
  const void* row_;
};

}  // namespace trueattn
