// Takes the logits' gradients back through a score function: to the score, to the hoisted arrays,
// and to the tables that it reads for each pair.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_FUNCTION_GRADIENTS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_FUNCTION_GRADIENTS_INL_H_
#undef TRUEATTN_CPU_ATTENTION_FUNCTION_GRADIENTS_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_FUNCTION_GRADIENTS_INL_H_
#endif

#include "cpu/attention/backward_plan.h"
#include "cpu/attention/logits-inl.h"
#include "cpu/matmul/matmul-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// For one task. A step's terms for keys and diagonals meet in a window for each share and head.
template <class Real>
class FunctionGradients {
  using Share = functions::Share;
  static_assert(kMaxTileKeys <= kMaxRunLanes && kBandRows * kMostBands <= kMaxRunLanes);

 public:
  FunctionGradients(const Unit& unit, const KeyTile& tile)
      : unit_(unit),
        tile_(tile),
        functions_(*unit.problem.compiled),
        score_(functions_.plan().score),
        sums_(functions_.sums(unit.worker)),
        buffers_(functions_.share_buffers(unit.worker)) {
    reads_derivatives_ = score_.slope >= 0;
    for (int n = 0; n < std::ssize(score_.shares); ++n) {
      const Share& share = score_.shares[n];
      reads_derivatives_ |= share.array < 0 || !score_.program[share.node].is_constant();
      buffers_.places[n] =
          share.array < 0
              ? functions::Layout::OfEntry{functions_.first_sum(unit.batch, share.table), 0, 0, 0}
              : functions_.array(share.array).layout.of(unit.problem, unit.batch);
    }
  }

  // If so, `add_row` must follow the function's run on that row.
  bool reads_derivatives() const { return reads_derivatives_; }

  void begin_step(std::span<const Row> rows) {
    first_head_ = rows.front().head;
    heads_ = lesser(unit_.group, static_cast<int>(rows.size()));
    queries_ = queries_of(rows);
    for_each_window([](int /*share*/, int /*head*/, Real* window, int count) {
      std::fill_n(window, count, 0);
    });
  }

  // `d_logits` become the gradients of the scores that the function was given.
  HWY_INLINE void add_row(const Machine& machine, const Row& row, const Columns& columns,
                          Real* d_logits) {
    add_shares(machine, row, columns, {d_logits, 0});
    if (score_.slope >= 0) chain(d_logits, machine[score_.slope], columns.keys, d_logits);
  }

  // `weights` has a row for each ShareWeight.
  HWY_NOINLINE void add_shares(const Machine& machine, const Row& row, const Columns& columns,
                               Matrix<Real> weights) {
    std::array<Real, kMaxTileKeys> products;
    for (int n = 0; n < std::ssize(score_.shares); ++n) {
      const Share& share = score_.shares[n];
      const bool is_one = score_.program[share.node].is_real(1);
      if (!is_one) chain(weights[share.weight], machine[share.node], columns.keys, products.data());
      add_share(machine, n, row, columns, is_one ? weights[share.weight] : products.data());
    }
  }

  HWY_NOINLINE void end_step() {
    for_each_window([&](int n, int head, const Real* window, int count) {
      const i64 first = functions_.gradient(score_.shares[n].array).first_sum +
                        buffers_.places[n](head, last_query(), tile_.first());
      for (int j = 0; j < count; ++j) {
        if (window[j] != 0) sums_.add(first + j, window[j]);
      }
    });
  }

  void end_task() { sums_.flush(); }

 private:
  static HWY_INLINE void chain(const Real* gradients, Lanes slopes, int count, Real* to) {
    for (int j = 0; j < count; j += kLanes<Real>) {
      store_as<Real>(
          VectorMath<Real>::chain(load_as<Real>(gradients + j), load_as<Real>(slopes.at<Real>(j))),
          to + j);
    }
  }

  int last_query() const { return queries_.first + queries_.count - 1; }

  functions::Axes tokens_of(int n) const {
    const int array = score_.shares[n].array;
    return array < 0 ? functions::kPair : functions_.plan().arrays[array].axes & functions::kTokens;
  }

  // `head` counts within the group.
  Real* window_of(int n, int head) const {
    const int slot =
        buffers_.places[n].head_stride == 0 ? 0 : (head + unit_.group - first_head_) % unit_.group;
    return static_cast<Real*>(buffers_.windows) +
           (i64{n} * buffers_.heads + slot) * Functions::ShareBuffers::kWindow;
  }

  template <class Visit>
  void for_each_window(const Visit& visit) const {
    for (int n = 0; n < std::ssize(score_.shares); ++n) {
      const functions::Axes tokens = tokens_of(n);
      if (tokens != functions::kKey && tokens != functions::kDiagonal) continue;
      const int count = tile_.count() + (tokens == functions::kKey ? 0 : queries_.count - 1);
      for (int slot = 0; slot < (buffers_.places[n].head_stride == 0 ? 1 : heads_); ++slot) {
        const int head = (first_head_ + slot) % unit_.group;
        visit(n, unit_.first_head() + head, window_of(n, head), count);
      }
    }
  }

  HWY_INLINE void add_share(const Machine& machine, int n, const Row& row, const Columns& columns,
                            const Real* terms) {
    const Share& share = score_.shares[n];
    const int count = columns.keys;
    const i64 place =
        buffers_.places[n](unit_.first_head() + row.head, row.query, tile_.first() + columns.begin);
    if (share.array < 0) {
      return for_each_element(machine, share, count, [&](int lane, int element) {
        if (terms[lane] != 0) sums_.add(place + element, terms[lane]);
      });
    }
    const Functions::ArrayGradient& gradient = functions_.gradient(share.array);
    switch (tokens_of(n)) {
      case functions::kPair:
        return add_scaled<Real>(terms, 1, count, static_cast<Real*>(gradient.totals) + place);
      case functions::kKey:
        return add_scaled<Real>(terms, 1, count, window_of(n, row.head) + columns.begin);
      case functions::kDiagonal:
        return add_scaled<Real>(terms, 1, count,
                                window_of(n, row.head) + columns.begin + last_query() - row.query);
      default:
        Vec<Real> sum = splat<Real>(0);
        for (int j = 0; j < count; j += kLanes<Real>)
          sum = sum +
                hn::IfThenElseZero(hn::FirstN(Tag<Real>(), count - j), load_as<Real>(terms + j));
        sums_.add(gradient.first_sum + place, hn::ReduceSum(Tag<Real>(), sum));
    }
  }

  const Unit& unit_;
  const KeyTile& tile_;
  const Functions& functions_;
  const functions::Score& score_;
  SumCache& sums_;
  const Functions::ShareBuffers& buffers_;
  bool reads_derivatives_;
  // Of the step.
  int first_head_ = 0, heads_ = 0;
  TokenSpan queries_{};
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
