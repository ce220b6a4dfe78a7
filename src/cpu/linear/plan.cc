#include "cpu/linear/plan.h"

#include "cpu/threads.h"

namespace trueattn::cpu {
namespace {

// Up to here, packing the right factor would cost more than it gains.
constexpr int kFewRows = 12;
constexpr int kFewRowsAcrossLines = 8;
// A chain of a block's packed rows stays in the second cache.
constexpr int kBlockRowBytes = 1056;
constexpr int kBlockColumns = 768;
constexpr int kRowGrain = 6;
// Reading an element of the right factor takes about as long as this many rows' arithmetic.
constexpr double kRowsPerRead = 2;

// The size of `blocks` even blocks.
int block_size(i64 total, i64 blocks, int grain) {
  return static_cast<int>(round_up(ceil_div(total, blocks), grain));
}

template <class Real>
void* take_scratch(const ProductProblem& p, const ProductPlan& plan, Workspace& workspace) {
  if (plan.has_few_rows) {
    return left_is_in_order(p) ? nullptr
                               : workspace.take<Real>(p.rows * round_up(p.depth, kDepthGrain));
  }
  return workspace.take<char>(BlockBuffers<Real>::bytes(p, plan) * plan.threads);
}

}  // namespace

ProductPlan::ProductPlan(const ProductProblem& p, const Context& context)
    : has_few_rows(p.rows <= (p.right.keeps_lines ? kFewRows : kFewRowsAcrossLines)) {
  const int real_bytes = size_of(sum_type(p.type));
  const i64 depth = greater<i64>(p.depth, 1);
  const int most_depth = p.type == DType::kFloat64 ? kMostDepth<double> : kMostDepth<float>;
  block_depth = block_size(depth, ceil_div(depth, most_depth), kDepthGrain);

  const i64 panels = ceil_div(p.columns, kPanelColumns);
  const double operations = (static_cast<double>(p.rows) + kRowsPerRead) * 2 *
                            static_cast<double>(p.columns) * static_cast<double>(depth);
  threads = thread_count(context, panels * ceil_div(p.rows, kFewRows), operations);

  const i64 most_columns = has_few_rows ? kFewRowsBytes / real_bytes / p.rows : kBlockColumns;
  column_blocks = ceil_div(panels, most_columns / kPanelColumns);
  row_blocks = ceil_div(p.rows, kBlockRowBytes / real_bytes);
  // No more than an eighth of the threads' turns may go unused. A block packs its rows and its
  // columns, so the longer side is the one to cut.
  while (8 * tasks() < 7 * round_up(tasks(), threads)) {
    const bool cuts_rows =
        p.rows / row_blocks > p.columns / column_blocks || column_blocks == panels;
    if (cuts_rows && has_few_rows) break;
    ++(cuts_rows ? row_blocks : column_blocks);
  }
  block_rows = has_few_rows ? static_cast<int>(p.rows) : block_size(p.rows, row_blocks, kRowGrain);
  block_columns = block_size(p.columns, column_blocks, kPanelColumns);
  row_blocks = ceil_div(p.rows, block_rows);
  column_blocks = ceil_div(p.columns, block_columns);
}

void reserve_product(ProductProblem& p, const Context& context, Workspace& workspace) {
  const auto take = p.type == DType::kFloat64 ? take_scratch<double> : take_scratch<float>;
  p.scratch = take(p, ProductPlan(p, context), workspace);
}

}  // namespace trueattn::cpu
