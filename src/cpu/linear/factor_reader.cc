#include "cpu/linear/factor_reader.h"

#include <cstring>
#include <numeric>
#include <span>

namespace trueattn::cpu {
namespace {

template <int kBytes>
void gather(const Line& from, i64 count, char* to) {
  for (i64 i = 0; i < count; ++i) {
    std::memcpy(to + i * kBytes, from.data + i * from.stride * kBytes, kBytes);
  }
}

// A factor's lines from one element on, as the prefetch queue takes them.
struct LinesFrom {
  Line operator[](i64 line) const { return line_of(factor, first.type, line, element); }

  const Factor& factor;
  i64 element;
  Line first;
};

}  // namespace

FactorReader::Part FactorReader::read(Span kept, Span depth, int lanes) {
  const Span lines = keeps_lines() ? kept : depth;
  const Span elements = keeps_lines() ? depth : kept;
  const i64 run = factor_.axes.size[0];
  const bool is_even = factor_.axes.rank == 1 || lines.first % run + lines.count <= run;
  if (factor_.step == 1 && is_even && kept.count >= lanes && depth.count == depth.padded()) {
    return {line_of(factor_, type_, lines.first, elements.first).data, factor_.stride[0],
            kept.count - kept.count % lanes};
  }
  const Span some{kept.first, lesser(kept.count, lanes)};
  const int stride = keeps_lines() ? depth.padded() : lanes;
  std::memset(copy_.data(), 0, i64{lanes} * depth.padded() * size_of(type_));
  keeps_lines() ? copy(some, depth, stride) : copy(depth, some, stride);
  return {copy_.data(), stride, lanes};
}

Line FactorReader::along(i64 kept, Span depth) {
  if (keeps_lines()) return line_of(factor_, type_, kept, depth.first);
  copy(depth, {kept, 1}, 1);
  return {copy_.data(), type_, 1};
}

void FactorReader::enqueue(Span kept, Span depth, PrefetchQueue& queue) const {
  const Span lines = keeps_lines() ? kept : depth;
  const Span elements = keeps_lines() ? depth : kept;
  if (lines.count == 0 || elements.count == 0) return;
  std::array<i64, kMostDepth<float>> indices;
  std::iota(indices.begin(), indices.begin() + lines.count, lines.first);
  queue.add(LinesFrom{factor_, elements.first, line_of(factor_, type_, 0, 0)},
            std::span(indices.data(), lines.count), 0, elements.count);
}

void FactorReader::copy(Span lines, Span elements, int stride) {
  const i64 bytes = size_of(type_);
  for (i64 i = 0; i < lines.count; ++i) {
    const Line from = line_of(factor_, type_, lines.first + i, elements.first);
    char* to = &copy_[i * stride * bytes];
    if (from.stride == 1) {
      std::memcpy(to, from.data, elements.count * bytes);
    } else {
      (bytes == 2 ? gather<2> : bytes == 4 ? gather<4> : gather<8>)(from, elements.count, to);
    }
  }
}

}  // namespace trueattn::cpu
