#include "cpu/linear/factor_reader.h"

#include <cstring>

namespace trueattn::cpu {
namespace {

template <int kBytes>
void gather(const Line& from, i64 count, char* to) {
  for (i64 i = 0; i < count; ++i) {
    std::memcpy(to + i * kBytes, from.data + i * from.stride * kBytes, kBytes);
  }
}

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
  const i64 run = factor_.axes.size[0];
  for (i64 line = lines.first; line < lines.end() && elements.count > 0;) {
    const Line first = line_of(factor_, type_, line, elements.first);
    const i64 count = lesser(lines.end() - line, run - line % run);
    queue.add({first.data, contiguous_bytes(first, elements.count),
               factor_.stride[0] * size_of(type_), count});
    line += count;
  }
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
