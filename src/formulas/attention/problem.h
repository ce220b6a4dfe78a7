// A validated attention call in one canonical form. Plain data, so kernels can take it by value.
#pragma once

#include "formulas/attention/operands.h"

struct trueattn_expression;

namespace trueattn {

constexpr int kMaxBatchAxes = 4;
constexpr int kMaxHeadSize = 8192;
// Leaves room to round a length up to any tile within an int.
constexpr int kMaxLength = (1 << 30) - 1;

struct BatchIndex {
  i64 at[kMaxBatchAxes];
};

// Always four axes: absent ones lead, with size 1.
struct BatchShape {
  i64 size[kMaxBatchAxes];

  TRUEATTN_INLINE i64 count() const { return size[0] * size[1] * size[2] * size[3]; }

  // The place of the entry that comes `flat`-th in row-major order.
  TRUEATTN_INLINE BatchIndex index(i64 flat) const {
    BatchIndex result{};
    for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
      if (flat < size[axis]) {
        result.at[axis] = flat;
        break;
      }
      result.at[axis] = flat % size[axis];
      flat /= size[axis];
    }
    return result;
  }

  // The reverse of `index`.
  TRUEATTN_INLINE i64 flat(const BatchIndex& b) const {
    return ((b.at[0] * size[1] + b.at[1]) * size[2] + b.at[2]) * size[3] + b.at[3];
  }

  // The last batch axis of a packed call counts the sequences of a pack. This is the packs' shape.
  TRUEATTN_INLINE BatchShape packs() const { return {{size[0], size[1], size[2], 1}}; }
  TRUEATTN_INLINE i64 sequences() const { return size[3]; }
};

// Tokens first <= n < first + count of a token axis.
struct TokenSpan {
  int first, count;
};

struct alignas(16) Sequence {
  TokenSpan queries, keys;
};

// A batch entry and the tokens that it owns, padding included: whole axes unless it is packed.
struct Entry : BatchIndex {
  TokenSpan queries, keys;
  bool packed;
};

// The token axis on which an operand holds its sequences one after another.
enum class Packing : u8 { kNone, kQueries, kKeys };

// A tensor seen at the problem's full shape. Strides count elements, and are 0 on every axis that
// is absent or has size 1. An output has stride 0 on a longer axis only if it is summed over it.
//
// A packed operand's last batch stride is that of its tokens, and an Entry steps along it to its
// first token. A bare BatchIndex with 0 there addresses a whole pack.
struct Operand {
  void* data;  // May be null in a workspace query, or if there are no elements.
  i64 batch_stride[kMaxBatchAxes];
  i64 stride[3];  // Of the axes after the batch axes, in their documented order.
  DType type;
  bool present;
  bool empty;  // It has no elements. A sum over an empty axis does have some, which must become 0.
  Packing packing = Packing::kNone;

  TRUEATTN_INLINE i64 offset(const BatchIndex& b, i64 x = 0, i64 y = 0, i64 z = 0) const {
    return b.at[0] * batch_stride[0] + b.at[1] * batch_stride[1] + b.at[2] * batch_stride[2] +
           b.at[3] * batch_stride[3] + x * stride[0] + y * stride[1] + z * stride[2];
  }

  TRUEATTN_INLINE i64 offset(const Entry& b, i64 x = 0, i64 y = 0, i64 z = 0) const {
    const i64 last = !b.packed || packing == Packing::kNone ? b.at[3]
                     : packing == Packing::kQueries         ? b.queries.first
                                                            : b.keys.first;
    return offset(BatchIndex{{b.at[0], b.at[1], b.at[2], last}}, x, y, z);
  }

  // From here on, `b` is a BatchIndex or an Entry.

  template <class Index>
  TRUEATTN_INLINE char* address(const Index& b, i64 x = 0, i64 y = 0, i64 z = 0) const {
    return static_cast<char*>(data) + offset(b, x, y, z) * size_of(type);
  }

  template <class Index>
  TRUEATTN_INLINE i64 integer(const Index& b, i64 x = 0) const {
    return load_integer(data, type, offset(b, x));
  }

  template <class Real, class Index>
  TRUEATTN_INLINE Real real(const Index& b, i64 x = 0, i64 y = 0, i64 z = 0) const {
    return load_real<Real>(data, type, offset(b, x, y, z));
  }
};

constexpr i64 kUnbounded = -1;

// The pool that holds paged keys and values. Their operands' token axis is that of one page.
struct Pages {
  int count, size;  // 0 if the keys are not paged.
  int per_entry;    // P
  i64 k_stride, v_stride;
};

// The score and the mask function. Only the host follows these pointers.
struct FunctionList {
  const trueattn_expression* expressions;
  const double* constants;
  int count;            // Of expressions; 0 if there is no function.
  i64 table_length[3];  // R, I and F

  // Filled in by a back end that compiles them into its kernels.
  struct Compiled {
    const char* source;  // On the host.
    char* memory;        // The numbers that the source leaves open, then the hoisted arrays.
    int mask_axes;
    bool masks, scores;
    bool has_slope, has_shares;  // The derivative by the score is not 1; one by a table is wanted.
    bool keeps_scores;           // What is made from the stored dS needs the scores too.
  } compiled;
};

struct Problem {
  BatchShape batch;
  // T and S. In a packed call they bound every sequence: they are the token axes of the bias and
  // the mask where those have any, and else all tokens.
  int q_len, kv_len;
  int q_tokens, kv_tokens;  // The token axes of the other operands: T and S, unless packed.
  int heads, kv_heads;      // H, G
  int dim, v_dim;           // D, E
  Pages pages;
  bool packed;
  bool aligns_ends;  // In a packed call: a sequence's q_offset is its keys less its queries.
  bool row_invariant;
  bool nan_for_bad_indices;
  u32 keep_threshold;
  // Of a packed call, by flat entry. The back end fills it in from the starts, once they are
  // checked.
  const Sequence* sequences;

#define TRUEATTN_ROW(field, ...) Operand field;
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW

  i64 q_offset;                   // Counts if neither q_offsets nor q_positions is present.
  i64 window_left, window_right;  // Or kUnbounded. Causal is a right bound of 0.
  double scale;
  double softcap;     // 0 if there is none.
  double keep_scale;  // 1 / (1 - dropout)
  FunctionList functions;

  TRUEATTN_INLINE bool has_functions() const { return functions.count != 0; }
  TRUEATTN_INLINE int group_size() const { return heads / kv_heads; }
  TRUEATTN_INLINE bool has_dropout() const { return q_dropout_words.present; }
  TRUEATTN_INLINE bool paged() const { return pages.size != 0; }
  TRUEATTN_INLINE bool packs_keys() const { return packed && !paged(); }

  // A kernel that knows `is_packed` when it is compiled says so, and pays nothing if it is not.
  TRUEATTN_INLINE Entry entry(const BatchIndex& b, bool is_packed) const {
    if (!is_packed) return {b, {0, q_len}, {0, kv_len}, false};
    const Sequence sequence = sequences[batch.flat(b)];
    return {b, sequence.queries, sequence.keys, true};
  }
  TRUEATTN_INLINE Entry entry(i64 flat) const { return entry(batch.index(flat), packed); }

  TRUEATTN_INLINE const Operand& operator[](Input input) const {
#define TRUEATTN_ROW(field, ...) input == Input::field ? field:
    return TRUEATTN_INPUTS(TRUEATTN_ROW) q;
#undef TRUEATTN_ROW
  }
};

struct Outputs {
#define TRUEATTN_ROW(field, ...) Operand field;
  TRUEATTN_OUTPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
};

// Those of the outputs are read, and those of the inputs written. Only d_q is never summed.
struct Gradients {
#define TRUEATTN_ROW(field, axes, types, derivative) TRUEATTN_IF_##derivative(Operand d_##field;)
  TRUEATTN_OUTPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
#define TRUEATTN_ROW(field, keyword, axes, types, presence, role, derivative, ring) \
  TRUEATTN_IF_##derivative(Operand d_##field;)
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
};

// A direction in which the inputs move, and what moves with them. An absent one is 0.
struct Tangents {
#define TRUEATTN_ROW(field, axes, types) Operand field;
  TRUEATTN_ROW_TANGENTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
#define TRUEATTN_ROW(field, keyword, axes, types, presence, role, derivative, ring) \
  TRUEATTN_IF_##derivative(Operand t_##field;)
  TRUEATTN_INPUTS(TRUEATTN_ROW)
#undef TRUEATTN_ROW
};

constexpr int kMaxDirections = 2;

// For a back end to assert, so that a new gradient or tangent is never passed over.
TRUEATTN_INLINE constexpr bool has_gradients_for(int inputs) {
  return sizeof(Gradients) == (2 + inputs) * sizeof(Operand);
}

}  // namespace trueattn
