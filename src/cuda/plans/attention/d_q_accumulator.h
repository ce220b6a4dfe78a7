// The host's side of QuerySums.
#pragma once

#include "cuda/kernels/attention/d_q_layout.h"
#include "cuda/runtime/stream.h"

namespace trueattn::cuda {

QuerySums take_query_sums(Workspace& workspace, const Problem& p, int block_rows, int block_columns,
                          int column_blocks);

// Before the first block is added to.
void clear_query_sums(const Stream& stream, const Problem& p, const QuerySums& sums);

// Scales the sums and rounds them to d_q.
void finish_query_sums(const Stream& stream, const Problem& p, const QuerySums& sums,
                       const Operand& d_q);

}  // namespace trueattn::cuda
