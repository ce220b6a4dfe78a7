// The host's side of DqAccumulator.
#pragma once

#include "cuda/kernels/attention/d_q_layout.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

DqAccumulator take_d_q_accumulator(Workspace& workspace, const Problem& p, int block_rows,
                                   int block_columns, int column_blocks);

// Before the first block is added to.
void clear_d_q_accumulator(const Stream& stream, const Problem& p, const DqAccumulator& sums);

// Scales the sums and rounds them to d_q.
void finish_d_q(const Stream& stream, const Problem& p, const DqAccumulator& sums,
                const Operand& d_q);

}  // namespace trueattn::cuda
