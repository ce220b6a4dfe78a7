#include "cuda/plans/attention/sums.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

#include "cuda/kernels/attention/helpers/parameters.h"

namespace trueattn::cuda {
namespace {

using Axis = StridedSumParameters::Axis;

// Axes come innermost first. The longest summed one is the one that threads share.
void add_axis(StridedSumParameters& s, Axis axis, bool innermost) {
  if (axis.size == 1) return;
  if (axis.result_stride != 0) {
    (innermost ? s.columns : s.kept[s.kept_axes++]) = axis;
    if (!innermost) s.pieces *= axis.size;
    return;
  }
  if (axis.size > s.terms.size) std::swap(axis, s.terms);
  if (axis.size == 1) return;
  s.summed[s.summed_axes++] = axis;
  s.outer_terms *= axis.size;
}

StridedSumParameters describe(const Operand& result, const Operand& source, const Extents& extents,
                              const PartialSums& partial) {
  StridedSumParameters s{};
  s.source = source.data;
  s.result = result.data;
  s.partial = partial.sums.data;
  s.first = partial.first;
  s.last = partial.last;
  s.columns = s.terms = {1, 0, 0, 0};
  s.pieces = s.outer_terms = s.ways = 1;
  for (int axis = 2; axis >= 0; --axis) {
    add_axis(
        s,
        {extents.size[axis], source.stride[axis], result.stride[axis], partial.sums.stride[axis]},
        axis == 2);
  }
  for (int axis = kMaxBatchAxes - 1; axis >= 0; --axis) {
    add_axis(s,
             {extents.batch.size[axis], source.batch_stride[axis], result.batch_stride[axis],
              partial.sums.batch_stride[axis]},
             false);
  }
  // Neighbouring blocks then share sectors, as where a bias has its heads innermost.
  std::ranges::sort(std::span(s.kept, s.kept_axes), {}, [](const Axis& axis) {
    return lesser(std::abs(axis.source_stride), std::abs(axis.result_stride));
  });
  s.pieces *= ceil_div(s.columns.size, piece_elements(source.type));
  return s;
}

Kernel sum_kernel(DType source, DType result) {
  Kernel kernel("cuda/kernels/attention/helpers/strided_sum.cuh", "strided_sum", kHelperThreads, 4);
  kernel.set({{"kSourceType", source}, {"kResultType", result}});
  return kernel;
}

void launch(const Stream& stream, const StridedSumParameters& s, DType source, DType result) {
  const int piece_bytes = piece_elements(source) * size_of(sum_type(source));
  stream.launch(sum_kernel(source, result), {ceil_div(s.pieces, kHelperThreads / s.ways)},
                s.ways > 1 ? kHelperThreads * piece_bytes : 0, s);
}

}  // namespace

void sum_into(const Stream& stream, const Operand& result, const Operand& source,
              const Extents& extents, const PartialSums& partial) {
  // Enough threads to keep any GPU's memory busy, while neighbours still read whole sectors.
  constexpr i64 kWantedThreads = 1 << 18;
  constexpr i64 kFewestTermsEach = 4;
  StridedSumParameters s = describe(result, source, extents, partial);
  const int most_ways = kHelperThreads / (s.pieces >= 4 ? 4 : 1);
  while (s.ways < most_ways && s.pieces * s.ways < kWantedThreads &&
         s.terms.size >= kFewestTermsEach * 2 * s.ways) {
    s.ways *= 2;
  }
  launch(stream, s, source.type, result.type);
}

void prepare_copy(const Stream& stream, DType type) {
  stream.prepare<StridedSumParameters>(sum_kernel(type, type));
}

void fill_zeros(const Stream& stream, const Operand& result, const Extents& extents) {
  if (!result.present || result.empty) return;
  StridedSumParameters s = describe(result, result, extents.stored_by(result), {});
  s.outer_terms = 0;
  launch(stream, s, result.type, result.type);
}

}  // namespace trueattn::cuda
