// What either pass does before its tasks.
#pragma once

#include "cpu/attention/entries.h"
#include "cpu/attention/passes.h"
#include "cpu/attention/segments.h"

namespace trueattn::cpu {

struct Preparation {
  Entries entries;
  AdjacentBias bias;
  SegmentKeys segments;

  Preparation(const Problem& p, int threads, Workspace& workspace)
      : entries(p, workspace), bias(p, workspace), segments(p, threads, workspace) {}

  PreparedProblem run(const Problem& p, const Context& context) const {
    PreparedProblem prepared{p, {}};
    prepared.sequences = entries.read(p);
    prepared.bias = bias.prepare(p, context);
    segments.find(prepared);
    return prepared;
  }
};

}  // namespace trueattn::cpu
