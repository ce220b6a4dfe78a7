// How a linear layer's product is cut into tasks on the CPU.
//
// The summed axis is cut into blocks, by its length alone. Within a block, the cells in each 16
// bytes go to as many chains, and a chain sums its cells in order. The result is the bias plus each
// chain of each block, in order. Few rows then need no transposes, since a vector holds the chains
// of some columns, and many rows run one matrix product for each chain. Both give the same bits.
#pragma once

#include "cpu/matmul/matrix.h"
#include "formulas/layers/product.h"

namespace trueattn::cpu {

using layers::Factor;
using layers::ProductProblem;

template <class Real>
inline constexpr int kChains = 16 / sizeof(Real);
template <class Real>
inline constexpr int kMostDepth = 192 * kChains<Real>;
// Kernels take the summed axis in multiples of this, filled up with zeros.
constexpr int kDepthGrain = 16;
// Whole register blocks of any instruction set.
constexpr int kPanelColumns = 4 * kMaxLanes;
// The size of the sums of a task of few rows, which lie on the stack.
constexpr int kFewRowsBytes = 16384;

// Some places along an axis.
struct Span {
  i64 first;
  int count;

  // Up to `most` places from `first` on, and none from `end` on.
  static Span of(i64 first, int most, i64 end) {
    return {first, static_cast<int>(clamped<i64>(end - first, 0, most))};
  }

  i64 end() const { return first + count; }
  int padded() const { return static_cast<int>(round_up(count, kDepthGrain)); }
};

struct ProductPlan {
  ProductPlan(const ProductProblem& p, const Context& context);

  i64 tasks() const { return row_blocks * column_blocks; }

  bool has_few_rows;
  int threads;
  int block_rows, block_columns, block_depth;
  i64 row_blocks, column_blocks;
};

// One thread's scratch for a product of many rows.
template <class Real>
struct BlockBuffers {
  BlockBuffers(Workspace& workspace, const ProductProblem& p, const ProductPlan& plan)
      : left(p.left.keeps_lines ? take_matrix<Real>(workspace, plan.block_rows, plan.block_depth)
                                : take_matrix<Real>(workspace, plan.block_depth, plan.block_rows)),
        right(take_matrix<Real>(workspace, plan.block_depth, kPanelColumns)),
        sums(take_matrix<Real>(workspace, plan.block_rows, plan.block_columns)) {}

  static i64 bytes(const ProductProblem& p, const ProductPlan& plan) {
    Workspace counter;
    const BlockBuffers buffers(counter, p, plan);
    return static_cast<i64>(counter.bytes());
  }

  static BlockBuffers of_worker(const ProductProblem& p, const ProductPlan& plan, int worker) {
    const i64 size = bytes(p, plan);
    Context share{};
    share.workspace = static_cast<char*>(p.scratch) + worker * size;
    share.workspace_bytes = size;
    Workspace workspace(share);
    return {workspace, p, plan};
  }

  Matrix<Real> left, right, sums;
};

// Whether the left factor's rows are padded cells as they lie. If not, the scratch of few rows
// holds such a copy.
inline bool left_is_in_order(const ProductProblem& p) {
  return p.type == sum_type(p.type) && p.left.keeps_lines && is_dense(p.left) &&
         p.depth % kDepthGrain == 0;
}

void reserve_product(ProductProblem& p, const Context& context, Workspace& workspace);
void run_product(const ProductProblem& p, const Context& context);

}  // namespace trueattn::cpu
