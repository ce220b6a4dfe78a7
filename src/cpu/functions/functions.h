// A call's score and mask functions on the CPU: their routines, arrays and sums, and the passes
// before and after the kernels.
#pragma once

#include <memory>

#include "cpu/functions/machine.h"
#include "cpu/functions/sum_cache.h"

namespace trueattn::cpu {

class Functions {
 public:
  // Where a hoisted array's gradient is summed.
  struct ArrayGradient {
    i64 first_sum = -1;      // Among the exact sums, if the kernel adds to it there.
    void* totals = nullptr;  // Of an array by pair, the sums' type, added to in turn. Else doubles.
  };

  // What a task of the backward pass keeps for each share of the score function.
  struct ShareBuffers {
    // A tile's keys, and a diagonal for each further query.
    static constexpr int kWindow = 2 * kMaxRunLanes;

    functions::Layout::OfEntry* places;
    void* windows;  // In the sums' type, by share and head.
    int heads;
  };

  Functions(const Problem& p, const Derivatives& derivatives, const functions::Bounds& bounds);
  Functions(const Functions&) = delete;
  Functions& operator=(const Functions&) = delete;

  void take_memory(const Problem& p, int threads, Workspace& workspace);

  // Fills the arrays and clears the sums.
  void begin(const Problem& p, const Context& context);
  // Takes the kernel's sums back through the stages, to the tables' gradient.
  void finish(const Problem& p) const;

  const functions::Plan& plan() const { return plan_; }
  bool masks() const { return plan_.mask.result >= 0; }
  bool scores() const { return plan_.score.result >= 0; }
  int score_node() const { return score_node_; }  // -1 if the score's program does not read it.

  Machine mask_machine(const Problem& p, const Entry& b, int worker) const {
    return {p, b, routines_[kMask], arrays_, directions_, workers_[worker].for_mask};
  }
  Machine score_machine(const Problem& p, const Entry& b, int worker) const {
    return {p, b, routines_[kScore], arrays_, directions_, workers_[worker].for_score};
  }

  const HoistedArray& array(int index) const { return arrays_[index]; }
  const ArrayGradient& gradient(int array) const { return gradients_[array]; }
  SumCache& sums(int worker) const { return workers_[worker].sums; }
  const ShareBuffers& share_buffers(int worker) const { return workers_[worker].shares; }
  // The exact sum of the element at which a table starts.
  i64 first_sum(const Entry& b, const functions::Table& table) const;

 private:
  struct alignas(kCacheLine) Worker {
    MachineMemory for_mask, for_score;
    SumCache sums;
    ShareBuffers shares;
  };

  // The two routines of each stage follow these.
  static constexpr int kMask = 0, kScore = 1;

  const Routine& routine_of(size_t stage, bool is_backward) const {
    return routines_[2 * (stage + 1) + (is_backward ? 1 : 0)];
  }

  void take_sums(const Problem& p, Workspace& workspace);
  void run_stage(const Problem& p, size_t stage, const Context& context) const;
  i64 bytes_of_totals(size_t array) const;
  template <class Real>
  void pull_back(const Problem& p) const;
  template <class Real>
  void differentiate_stage(const Problem& p, size_t stage) const;

  functions::Plan plan_;
  std::span<const Tangents> directions_;
  i64 table_length_;
  Operand d_tables_{};
  std::vector<Routine> routines_;
  int score_node_ = -1;
  std::vector<HoistedArray> arrays_;
  std::vector<ArrayGradient> gradients_;
  mutable std::vector<Worker> workers_;
  Operand table_totals_{};  // Doubles, in the gradient's shape.
  // ExactSums. Those of the tables come first: for each entry of the gradient, the span that the
  // kernel reads.
  char* sums_ = nullptr;
  i64 sum_count_ = 0, first_read_ = 0, read_span_ = 0;
};

// Calls visit(lane, element) for the lanes at which a share's load is within its table.
template <class Visit>
void for_each_element(const Machine& machine, const functions::Share& share, int count,
                      const Visit& visit) {
  const Lanes rows = machine[share.row];
  const Lanes columns = machine[share.column];
  const u32 height = share.table.rows;
  const u32 width = share.table.columns;
  for (int lane = 0; lane < count; ++lane) {
    const u32 row = *rows.at<u32>(lane);
    const u32 column = *columns.at<u32>(lane);
    if (row < height && column < width) visit(lane, static_cast<int>(row * width + column));
  }
}

// The workspace must be known without data, but data may allow a faster plan.
class FunctionPreparation {
 public:
  FunctionPreparation(const Problem& p, const Derivatives& derivatives, int threads,
                      Workspace& workspace);

  // Narrows the problem's window. Returns null if the call has no function.
  const Functions* run(Problem& p, const Context& context);

 private:
  size_t bytes_of(const Problem& p, Functions& functions) const;

  Derivatives derivatives_;
  int threads_;
  std::unique_ptr<Functions> functions_;
  size_t bytes_ = 0;
  char* memory_ = nullptr;
};

}  // namespace trueattn::cpu
