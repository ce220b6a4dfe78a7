// How a linear layer's product is cut into tasks on the CPU.
//
// A sum starts as the bias. Its terms are taken in order, in blocks of kDepthBlock that each start
// from 0 and are then added to it. Every kernel keeps that order, so no cut changes a bit.
#pragma once

#include "cpu/matmul/matrix.h"
#include "formulas/layers/product.h"

namespace trueattn::cpu {

using layers::Factor;
using layers::ProductProblem;

constexpr int kDepthBlock = 256;
// Whole register blocks of any instruction set.
constexpr int kPanelColumns = 4 * kMaxLanes;
// Up to here, packing the right factor would cost more than it gains.
constexpr int kFewRows = 16;
// The size of the sums of a task of few rows, which lie on the stack.
constexpr int kFewRowsBytes = 16384;

struct ProductPlan {
  ProductPlan(const ProductProblem& p, const Context& context);

  i64 tasks() const { return row_blocks * column_blocks; }

  bool has_few_rows;
  int threads;
  int block_rows, block_columns;
  i64 row_blocks, column_blocks;
};

// One thread's scratch for a product of many rows.
template <class Real>
struct BlockBuffers {
  BlockBuffers(Workspace& workspace, const ProductProblem& p, const ProductPlan& plan)
      : left(p.left.keeps_lines ? take_matrix<Real>(workspace, plan.block_rows, kDepthBlock)
                                : take_matrix<Real>(workspace, kDepthBlock, plan.block_rows)),
        right(take_matrix<Real>(workspace, kDepthBlock, kPanelColumns)),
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

// Whether few rows serve as they lie. Otherwise the scratch holds them, `depth` apart.
inline bool reads_left_in_place(const ProductProblem& p) {
  return p.type == sum_type(p.type) && p.left.keeps_lines && is_dense(p.left);
}

void reserve_product(ProductProblem& p, const Context& context, Workspace& workspace);
void run_product(const ProductProblem& p, const Context& context);

}  // namespace trueattn::cpu
