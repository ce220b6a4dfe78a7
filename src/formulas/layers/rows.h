// One step of a layer that works on rows, in the form that both back ends run. Plain data.
//
// A row is cut into chunks, which fit a tile, and the chunks are grouped into parts, which run in
// parallel. The cuts follow from shapes and strides alone, so the order of every sum is fixed.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::layers {

// A tensor's 15 axes, and up to two that a layer adds.
constexpr int kMaxAxes = 17;

// Axes counted by one flat index, the fastest first. There is at least one.
struct Axes {
  int rank;
  i64 count;
  i64 size[kMaxAxes];

  TRUEATTN_INLINE i64 offset(const i64* stride, i64 flat) const {
    i64 result = 0;
    int axis = 0;
    for (; axis + 1 < rank && flat != 0; ++axis) {
      const i64 rest = flat / size[axis];
      result += (flat - rest * size[axis]) * stride[axis];
      flat = rest;
    }
    return result + flat * stride[axis];
  }
};

struct Array {
  void* data;
  DType type;
  bool present;
  i64 field_stride;      // Between the values that one place holds, as in `row_stats`.
  i64 stride[kMaxAxes];  // Of the rows' axes, then of the columns'. 0 where it does not vary.
};

enum Role {
  kX,
  kY,
  kDY,
  kDX,
  kWeight,
  kBias,
  kDWeight,
  kDBias,
  kRunningMean,
  kRunningVariance,
  kIndices,
  kTargets,
  kDTargets,
  kStats,
  kPartials,  // For each row the summary of each part, then that of them all.
  kRoleCount
};

enum class RowProgramId {
  kActivationForward,
  kActivationBackward,
  kSoftmaxForward,
  kSoftmaxBackward,
  kCrossEntropyForward,
  kCrossEntropyTotal,
  kCrossEntropyBackward,
  kNormForward,
  kNormBackward,
  kNormParameters,
  kCount
};

constexpr int kProgramCount = static_cast<int>(RowProgramId::kCount);

// Rows of several parts that need a summary take the last three phases, one after the other.
enum class Phase { kWhole, kSummarize, kMerge, kApply };

constexpr int kMaxSummaryFields = 5;

// These three have the C ABI's values.
enum class Activation { kRelu = 1, kSigmoid, kTanh, kElu, kSilu, kGelu, kGeluTanh };
enum class Reduction { kMean, kSum, kNone };
enum class Norm { kLayer = 1, kRms, kBatch };

struct ActivationOptions {
  Activation kind;
  double alpha;
};

struct SoftmaxOptions {
  bool log, share_infinity;
};

struct CrossEntropyOptions {
  Reduction reduction;
  bool ignores;
  i64 ignore_index, first_index;
  double label_smoothing;
};

struct NormOptions {
  Norm kind;
  bool use_running;
  double epsilon, momentum;
};

struct RowProblem {
  RowProgramId program;
  DType type;       // That of most arrays.
  bool summarizes;  // Whether each row is reduced,
  bool applies;     // and whether its elements are then mapped to outputs.
  bool across;      // Whether neighbouring lanes take neighbouring rows, not columns.
  Axes rows, columns;
  Array arrays[kRoleCount];

  ActivationOptions activation;
  SoftmaxOptions softmax;
  CrossEntropyOptions cross_entropy;
  NormOptions norm;

  // The back end's cuts. Even an empty row has a chunk.
  int chunk_length;
  i64 chunks, chunks_per_part, parts;

  TRUEATTN_INLINE const Array& operator[](Role role) const { return arrays[role]; }
  TRUEATTN_INLINE bool has(Role role) const { return arrays[role].present; }

  // Whether a row's bits must not depend on the other rows, so that no cut may count them.
  TRUEATTN_INLINE bool is_row_invariant() const {
    return program == RowProgramId::kSoftmaxForward ||
           program == RowProgramId::kCrossEntropyForward ||
           (program == RowProgramId::kNormForward && norm.kind != Norm::kBatch);
  }

  TRUEATTN_INLINE const i64* column_strides(Role role) const {
    return arrays[role].stride + rows.rank;
  }
  TRUEATTN_INLINE i64 row_offset(Role role, i64 row, i64 field = 0) const {
    return rows.offset(arrays[role].stride, row) + field * arrays[role].field_stride;
  }
  TRUEATTN_INLINE i64 column_offset(Role role, i64 column) const {
    return columns.offset(column_strides(role), column);
  }

  TRUEATTN_INLINE int length_of(i64 chunk) const {
    return static_cast<int>(lesser<i64>(chunk_length, columns.count - chunk * chunk_length));
  }
};

constexpr i64 kIgnoredClass = -1;
constexpr i64 kInvalidClass = -2;

// The column that a row's class index names.
TRUEATTN_INLINE i64 class_of(const RowProblem& p, i64 row) {
  const CrossEntropyOptions& options = p.cross_entropy;
  const i64 index = load_integer(p[kIndices].data, p[kIndices].type, p.row_offset(kIndices, row));
  if (options.ignores && index == options.ignore_index) return kIgnoredClass;
  const bool valid = index >= options.first_index && index - options.first_index < p.columns.count;
  return valid ? index - options.first_index : kInvalidClass;
}

// Like load_real, for targets that may be bool too.
template <class Real>
TRUEATTN_INLINE Real load_number(const Array& array, i64 offset) {
  if (array.type != DType::kBool) return load_real<Real>(array.data, array.type, offset);
  return static_cast<const u8*>(array.data)[offset] != 0 ? 1 : 0;
}

// Like store_real, with one rounding from float64 to 16 bits too: a float that is not exact gets an
// odd last bit, so it cannot become a tie.
template <class Real>
TRUEATTN_INLINE void store_number(const Array& array, i64 offset, Real value) {
  if (sizeof(Real) == 8 && size_of(array.type) == 2) {
    const auto nearest = static_cast<float>(value);
    u32 bits = bits_as<u32>(nearest);
    if ((nearest < value || nearest > value) && bits % 2 == 0) {
      bits += (nearest < value) == (value > 0) ? 1 : ~0U;
    }
    value = bits_as<float>(bits);
  }
  store_real(array.data, array.type, offset, value);
}

}  // namespace trueattn::layers
