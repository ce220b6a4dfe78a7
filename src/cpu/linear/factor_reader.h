// Gives the kernels parts of a factor with any strides as evenly spaced, contiguous lines.
#pragma once

#include <array>

#include "cpu/linear/plan.h"
#include "cpu/matmul/prefetch_queue.h"

namespace trueattn::cpu {

inline Line line_of(const layers::Lines& lines, DType type, i64 line, i64 element) {
  return {static_cast<char*>(lines.data) + lines.offset(line, element) * size_of(type), type,
          lines.step};
}

class FactorReader {
 public:
  // The factor's lines, cut to `kept` places of the kept axis and a padded block of the other.
  struct Part {
    const void* data;
    i64 stride;
    int kept;
  };

  FactorReader(const Factor& factor, DType type) : factor_(factor), type_(type) {}

  bool keeps_lines() const { return factor_.keeps_lines; }

  // The first of the places, in a multiple of `lanes`. Those that cannot be read in place come one
  // vector at a time, as a copy that is filled up with zeros and lasts until the next call.
  Part read(Span kept, Span depth, int lanes);

  // One place of the kept axis. If that takes a copy, it lasts until the next call.
  Line along(i64 kept, Span depth);

  // For one panel and one block of the summed axis.
  void enqueue(Span kept, Span depth, PrefetchQueue& queue) const;

 private:
  // Copies into lines of `stride` elements.
  void copy(Span lines, Span elements, int stride);

  const Factor& factor_;
  DType type_;
  alignas(kCacheLine) std::array<char, sizeof(float) * kMaxLanes * kMostDepth<float>> copy_;
};

}  // namespace trueattn::cpu
