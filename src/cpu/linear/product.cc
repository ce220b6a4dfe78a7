// Runs the tasks of a linear layer's product. Each computes one block of the result.
#include <algorithm>
#include <array>
#include <limits>

#include "base/floating_point_mode.h"
#include "cpu/dispatch.h"
#include "cpu/huge_pages.h"
#include "cpu/linear/plan.h"
#include "cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/linear/product.cc"
#include <hwy/foreach_target.h>

#include "cpu/linear/few_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

template <class Format>
class Product {
  using Real = typename Format::Real;
  static constexpr int kWidth = kLanes<Real>;

 public:
  Product(const ProductProblem& p, const Context& context)
      : p_(p), plan_(p, context), left_(p.left, p.type), right_(p.right, p.type) {}

  void run() const {
    const Matrix<Real> few_rows = plan_.has_few_rows ? whole_left() : Matrix<Real>{};
    parallel_for(plan_.threads, Subnormals::kKeep, plan_.tasks(), [&](i64 task, int worker) {
      const Span rows =
          span_of(task % plan_.row_blocks * plan_.block_rows, plan_.block_rows, p_.rows);
      const Span columns =
          span_of(task / plan_.row_blocks * plan_.block_columns, plan_.block_columns, p_.columns);
      plan_.has_few_rows ? run_few_rows(few_rows, rows, columns) : run_block(rows, columns, worker);
    });
  }

 private:
  Matrix<Real> whole_left() const {
    if (reads_left_in_place(p_)) return {static_cast<Real*>(p_.left.data), p_.left.stride[0]};
    // Converting float16 must not depend on the caller's mode.
    const FloatingPointMode mode(false);
    const Matrix<Real> packed{static_cast<Real*>(p_.scratch), p_.depth};
    for (i64 row = 0; row < p_.rows; ++row) {
      for (i64 k = 0; k < p_.depth; k += kDepthBlock) {
        left_.pack_along(row, span_of(k, kDepthBlock, p_.depth), packed[row] + k / Format::kDepth);
      }
    }
    return packed;
  }

  HWY_NOINLINE void run_few_rows(Matrix<Real> left, Span rows, Span columns) const {
    alignas(kCacheLine) std::array<Real, kFewRowsBytes / sizeof(Real)> sums_memory;
    alignas(kCacheLine) std::array<Real, kFewRowsBytes / sizeof(Real)> scratch;
    static_assert(scratch.size() >= size_t{kDepthBlock} * kWidth);
    const Matrix<Real> sums{sums_memory.data(), round_up(columns.count, kWidth)};
    start_sums(rows, columns, sums);

    int columns_done = 0;
    i64 depth_done = 0;
    with_elements<Format>(p_.type, [&]<class Stored>(Stored) HWY_ATTR {
      using Kernel = FewRows<Format, Stored>;
      if (!is_dense(p_.right)) return;
      columns_done = columns.count - columns.count % Kernel::kColumnGrain;
      depth_done = p_.depth - (p_.depth % Kernel::kDepthGrain == 0 ? 0 : p_.depth % kDepthBlock);
      const Matrix<const Stored> all{static_cast<const Stored*>(p_.right.data), p_.right.stride[0]};
      const auto right =
          p_.right.keeps_lines ? all.from(columns.first) : all.from(0, columns.first);
      const Kernel kernel{left, right, sums, rows.count, columns_done, depth_done};
      p_.right.keeps_lines ? kernel.add_along_lines()
                           : kernel.add_across_lines({scratch.data(), sums.stride});
    });

    // What is left is packed, one vector wide.
    const Matrix<Real> panel{scratch.data(), kWidth};
    for (int column = 0; column < columns.count; column += kWidth) {
      const Span kept = span_of(columns.first + column, kWidth, p_.columns);
      for (i64 k = column < columns_done ? depth_done : 0; k < p_.depth; k += kDepthBlock) {
        const Span depth = span_of(k, kDepthBlock, p_.depth);
        right_.pack_across(kept, depth, panel);
        matmul<Format>(left.from(0, k / Format::kDepth), panel, sums.from(0, column),
                       {rows.count, kept.count, depth.count}, Result::kAdd);
      }
    }
    store_sums(rows, columns, sums);
  }

  HWY_NOINLINE void run_block(Span rows, Span columns, int worker) const {
    const auto buffers = BlockBuffers<Real>::of_worker(p_, plan_, worker);
    const i64 end = columns.first + columns.count;
    PrefetchQueue queue;
    start_sums(rows, columns, buffers.sums);
    for (i64 k = 0; k < p_.depth; k += kDepthBlock) {
      const Span depth = span_of(k, kDepthBlock, p_.depth);
      pack_left(rows, depth, buffers.left);
      for (int column = 0; column < columns.count; column += kPanelColumns) {
        const Span panel = span_of(columns.first + column, kPanelColumns, end);
        right_.pack_across(panel, depth, buffers.right);
        const bool is_last = panel.first + panel.count == end;
        queue.clear();
        right_.enqueue(
            span_of(is_last ? columns.first : panel.first + panel.count, kPanelColumns, end),
            is_last ? span_of(k + kDepthBlock, kDepthBlock, p_.depth) : depth, queue);
        const auto multiply =
            p_.left.keeps_lines ? matmul<Format> : matmul<Format, Left::kTransposed>;
        multiply(buffers.left, buffers.right, buffers.sums.from(0, column),
                 {rows.count, panel.count, depth.count}, Result::kAdd, queue.unless_empty());
      }
    }
    store_sums(rows, columns, buffers.sums);
  }

  void pack_left(Span rows, Span depth, Matrix<Real> to) const {
    if (!p_.left.keeps_lines) return left_.pack_across(rows, depth, to);
    for (int row = 0; row < rows.count; ++row) left_.pack_along(rows.first + row, depth, to[row]);
  }

  HWY_NOINLINE void start_sums(Span rows, Span columns, Matrix<Real> sums) const {
    for (int row = 0; row < rows.count; ++row) {
      const int filled = p_.has_bias ? columns.count : 0;
      std::fill(sums[row] + filled, sums[row] + round_up(columns.count, kWidth), Real{0});
      if (!p_.has_bias) continue;
      const Line bias = line_of(p_.bias, p_.type, rows.first + row, columns.first);
      PlainFormat<Real>::pack_along(bias, columns.count, sums[row]);
    }
  }

  HWY_NOINLINE void store_sums(Span rows, Span columns, Matrix<Real> sums) const {
    // Which of two NaNs an instruction passes on depends on the kernel.
    const auto not_a_number = splat(std::numeric_limits<Real>::quiet_NaN());
    for (int row = 0; row < rows.count; ++row) {
      for (int column = 0; column < columns.count; column += kWidth) {
        const auto sum = load_as<Real>(sums[row] + column);
        store_as<Real>(hn::IfThenElse(hn::IsNaN(sum), not_a_number, sum), sums[row] + column);
      }
      const Line to = line_of(p_.result, p_.type, rows.first + row, columns.first);
      store_row<Real>(sums[row], 1, columns.count, to.data, to.type, to.stride);
    }
  }

  const ProductProblem& p_;
  ProductPlan plan_;
  FactorPacker<Format> left_, right_;
};

void run_product(const ProductProblem& p, const Context& context) {
  with_format(p.type, [&]<class Format>(Format) { Product<Format>(p, context).run(); });
}

}  // namespace
}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trueattn::cpu {

void run_product(const ProductProblem& p, const Context& context) {
  if (layers::is_dense(p.result) && p.result.stride[0] == p.columns) {
    advise_huge_pages(p.result.data, p.rows * p.columns * size_of(p.type));
  }
  TRUEATTN_DISPATCH_PRODUCTS(p.type == DType::kBFloat16, run_product)(p, context);
}

}  // namespace trueattn::cpu
#endif
