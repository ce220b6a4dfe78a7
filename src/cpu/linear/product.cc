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
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

// The kernels that depend on how the elements are stored.
template <class Real>
struct TypedKernels {
  void (*pack_across)(FactorReader&, Span, Span, Matrix<Real>);
  void (*add_few_rows)(const FewRowsTask<Real>&, FactorReader&);
};

template <class Format, class Real = typename Format::Real>
TypedKernels<Real> kernels_for(DType type) {
  const auto of = []<class Stored>(Stored) {
    return TypedKernels<Real>{Cells<Format, Stored>::pack_across, FewRows<Format, Stored>::add};
  };
  if constexpr (Format::kDepth == 2) {
    return of(hwy::bfloat16_t{});
  } else if constexpr (sizeof(Real) == 8) {
    return of(double{});
  } else {
    if (type == DType::kFloat32) return of(float{});
    return type == DType::kFloat16 ? of(hwy::float16_t{}) : of(hwy::bfloat16_t{});
  }
}

// The kernels may differ in the sign of a zero and in which NaN they pass on, so this leaves one of
// each. `sums` holds whole vectors.
template <class Real>
HWY_NOINLINE void store_canonical(Real* sums, int count, const Line& to) {
  const auto canonical = [&](int i) HWY_ATTR {
    const auto sum = load_as<Real>(sums + i) + splat<Real>(0);
    return hn::IfThenElse(hn::IsNaN(sum), splat(std::numeric_limits<Real>::quiet_NaN()), sum);
  };
  int done = 0;
  with_stored_type<Real>(to.type, [&]<class Stored>(Stored) HWY_ATTR {
    auto* elements = reinterpret_cast<Stored*>(to.data);
    for (const int end = to.stride == 1 ? count : 0; done + kLanes<Real> <= end;
         done += kLanes<Real>) {
      store_as<Real>(canonical(done), elements + done);
    }
  });
  for (int i = done; i < count; i += kLanes<Real>) store_as<Real>(canonical(i), sums + i);
  for (; done < count; ++done) to.set(done, sums[done]);
}

template <class Format>
class Product {
  using Real = typename Format::Real;
  static constexpr int kWidth = kLanes<Real>;

 public:
  Product(const ProductProblem& p, const Context& context)
      : p_(p), plan_(p, context), kernels_(kernels_for<Format>(p.type)) {}

  void run() const {
    const Matrix<Real> few_rows = plan_.has_few_rows ? whole_left() : Matrix<Real>{};
    parallel_for(plan_.threads, Subnormals::kKeep, plan_.tasks(), [&](i64 task, int worker) {
      const Span rows =
          Span::of(task % plan_.row_blocks * plan_.block_rows, plan_.block_rows, p_.rows);
      const Span columns =
          Span::of(task / plan_.row_blocks * plan_.block_columns, plan_.block_columns, p_.columns);
      plan_.has_few_rows ? run_few_rows(few_rows, rows, columns) : run_block(rows, columns, worker);
    });
  }

 private:
  Span depth_from(i64 k) const { return Span::of(k, plan_.block_depth, p_.depth); }

  HWY_NOINLINE Matrix<Real> whole_left() const {
    if (left_is_in_order(p_)) return {static_cast<Real*>(p_.left.data), p_.left.stride[0]};
    const FloatingPointMode keep_subnormals(false);
    const Matrix<Real> packed{static_cast<Real*>(p_.scratch), round_up(p_.depth, kDepthGrain)};
    FactorReader left(p_.left, p_.type);
    for (i64 row = 0; row < p_.rows; ++row) {
      for (i64 k = 0; k < p_.depth; k += plan_.block_depth) {
        pack_in_order<Format>(left, row, depth_from(k), packed[row] + k / Format::kDepth);
      }
    }
    return packed;
  }

  HWY_NOINLINE void run_few_rows(Matrix<Real> left, Span rows, Span columns) const {
    alignas(kCacheLine) std::array<Real, kFewRowsBytes / sizeof(Real)> memory;
    const Matrix<Real> sums{memory.data(), round_up(columns.count, kWidth)};
    FactorReader right(p_.right, p_.type);
    start_sums(rows, columns, sums);
    kernels_.add_few_rows({left, sums, rows.count, columns, p_.depth, plan_.block_depth}, right);
    store_sums(rows, columns, sums);
  }

  HWY_NOINLINE void run_block(Span rows, Span columns, int worker) const {
    const auto buffers = BlockBuffers<Real>::of_worker(p_, plan_, worker);
    FactorReader right(p_.right, p_.type);
    PrefetchQueue queue;
    const bool starts_from_nothing = !p_.has_bias && p_.depth > 0;
    if (!starts_from_nothing) start_sums(rows, columns, buffers.sums);
    for (Span depth = depth_from(0); depth.count > 0; depth = depth_from(depth.end())) {
      pack_left(rows, depth, buffers.left);
      const auto panel_from = [&](i64 first) {
        return Span::of(first, kPanelColumns, columns.end());
      };
      for (Span panel = panel_from(columns.first); panel.count > 0;
           panel = panel_from(panel.end())) {
        kernels_.pack_across(right, panel, depth, buffers.right);
        queue.clear();
        if (panel.end() < columns.end()) {
          right.enqueue(panel_from(panel.end()), depth, queue);
        } else {
          right.enqueue(panel_from(columns.first), depth_from(depth.end()), queue);
        }
        queue.spread_over(0.5 * rows.count * panel.count * depth.count);
        add_chains(buffers, panel.first - columns.first,
                   {rows.count, panel.count, depth.padded() / kChains<Real>},
                   starts_from_nothing && depth.first == 0 ? Result::kOverwrite : Result::kAdd,
                   queue);
      }
    }
    store_sums(rows, columns, buffers.sums);
  }

  HWY_NOINLINE void pack_left(Span rows, Span depth, Matrix<Real> to) const {
    FactorReader left(p_.left, p_.type);
    if (!left.keeps_lines()) return kernels_.pack_across(left, rows, depth, to);
    alignas(kCacheLine) std::array<Real, kMostDepth<Real>> in_order;
    for (int row = 0; row < rows.count; ++row) {
      Real* from = in_order.data();
      if (left_is_in_order(p_)) {
        from = reinterpret_cast<Real*>(left.along(rows.first + row, depth).data);
      } else {
        pack_in_order<Format>(left, rows.first + row, depth, from);
      }
      sort_into_chains(from, cells<Format>(depth.padded()) / kChains<Real>, to[row]);
    }
  }

  void add_chains(const BlockBuffers<Real>& buffers, i64 column, ProductShape of_chain,
                  Result first, PrefetchQueue& queue) const {
    const bool as_stored = p_.left.keeps_lines;
    const auto multiply = as_stored ? matmul<Format> : matmul<Format, Left::kTransposed>;
    for (int chain = 0; chain < kChains<Real>; ++chain) {
      const int cell = chain * cells<Format>(of_chain.depth);
      multiply(as_stored ? buffers.left.from(0, cell) : buffers.left.from(cell),
               buffers.right.from(cell), buffers.sums.from(0, column), of_chain,
               chain == 0 ? first : Result::kAdd, &queue, nullptr);
    }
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
    for (int row = 0; row < rows.count; ++row) {
      store_canonical(sums[row], columns.count,
                      line_of(p_.result, p_.type, rows.first + row, columns.first));
    }
  }

  const ProductProblem& p_;
  ProductPlan plan_;
  TypedKernels<Real> kernels_;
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
