// What every pass does before its tasks.
#pragma once

#include "cpu/attention/entries.h"
#include "cpu/attention/passes.h"
#include "cpu/attention/segments.h"
#include "cpu/attention/tile_mask.h"
#include "cpu/functions/functions.h"

namespace trueattn::cpu {

struct Preparation {
  Entries entries;
  AdjacentBias bias;
  SegmentKeys segments;
  FunctionPreparation functions;
  MaskedRows* masked_rows;

  Preparation(const Problem& p, const Derivatives& derivatives, int threads, Workspace& workspace)
      : entries(p, workspace),
        bias(p, workspace),
        segments(p, threads, workspace),
        functions(p, derivatives, threads, workspace),
        masked_rows(workspace.take<MaskedRows>(p.has_functions() ? threads : 0)) {}

  PreparedProblem run(const Problem& p, const Context& context) {
    PreparedProblem prepared{p, {}};
    prepared.sequences = entries.read(p);
    prepared.bias = bias.prepare(p, context);
    prepared.compiled = functions.run(prepared, context);
    if (prepared.compiled != nullptr) {
      if (prepared.compiled->masks()) prepared.masked_rows = masked_rows;
      prepared.has_score_function = prepared.compiled->scores();
    }
    segments.find(prepared);
    return prepared;
  }
};

}  // namespace trueattn::cpu
