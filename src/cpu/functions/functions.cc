#include "cpu/functions/functions.h"

#include <algorithm>
#include <cstring>

#include "attention/extents.h"
#include "cpu/functions/bounds.h"
#include "cpu/threads.h"
#include "formulas/functions/exact_sum.h"

namespace trueattn::cpu {
namespace {

using functions::Axes;
using functions::Share;

std::vector<int> nodes_of(const std::vector<Share>& shares, std::vector<int> nodes = {}) {
  for (const Share& share : shares)
    nodes.insert(nodes.end(), {share.node, share.row, share.column});
  std::erase(nodes, -1);
  return nodes;
}

// Cuts a stage's elements into tasks, and those into runs of lanes.
class Runs {
 public:
  Runs(const Problem& p, Axes axes)
      : tokens_(axes & functions::kTokens),
        entries_((axes & functions::kEntry) != 0 ? p.batch.count() : 1),
        heads_((axes & functions::kHead) != 0 ? p.heads : 1),
        blocks_(tokens_ == functions::kPair ? ceil_div(p.q_len, kBlockRows) : 1) {}

  i64 tasks() const { return entries_ * heads_ * blocks_; }
  i64 entry(i64 task) const { return task / blocks_ / heads_; }

  // Calls visit(head, query, key, lanes).
  template <class Visit>
  void visit(i64 task, const Entry& b, const Visit& visit) const {
    const auto head = static_cast<int>(task / blocks_ % heads_);
    const int queries = b.queries.count;
    const auto along = [&](int count, int query) {
      for (i64 first = 0; first < count; first += kMaxRunLanes) {
        const auto lanes = static_cast<int>(lesser<i64>(kMaxRunLanes, count - first));
        const auto at = static_cast<int>(first);
        query < 0 ? visit(head, at, 0, lanes) : visit(head, query, at, lanes);
      }
    };
    if (tokens_ == 0) return along(1, 0);
    if (queries == 0 || b.keys.count == 0) return;
    if (tokens_ == functions::kQuery) return along(queries, -1);
    if (tokens_ == functions::kDiagonal) return along(queries + b.keys.count - 1, queries - 1);
    const auto first = static_cast<int>(task % blocks_ * kBlockRows);
    const int end = tokens_ == functions::kKey ? 1 : lesser(first + kBlockRows, queries);
    for (int query = first; query < end; ++query) along(b.keys.count, query);
  }

 private:
  static constexpr int kBlockRows = 64;

  Axes tokens_;
  i64 entries_, heads_, blocks_;
};

}  // namespace

Functions::Functions(const Problem& p, const Derivatives& derivatives,
                     const functions::Bounds& bounds)
    : plan_(functions::make_plan(p, derivatives, bounds)),
      directions_(derivatives.directions),
      table_length_(p.functions.table_length[0]) {
  if (derivatives.gradients != nullptr) d_tables_ = derivatives.gradients->d_real_tables;
  const functions::Score& score = plan_.score;
  routines_.reserve(2 * (plan_.stages.size() + 1));
  routines_.emplace_back(p, plan_.mask.program, functions::kPair,
                         nodes_of({}, {plan_.mask.result}));
  std::vector<int> of_score{score.result, score.slope};
  of_score.insert(of_score.end(), score.higher.begin(), score.higher.end());
  routines_.emplace_back(p, score.program, functions::kPair,
                         nodes_of(score.shares, std::move(of_score)));
  for (const functions::Stage& stage : plan_.stages) {
    std::vector<int> stored;
    for (const functions::Store& store : stage.stores) stored.push_back(store.node);
    routines_.emplace_back(p, stage.forward, stage.axes, stored);
    routines_.emplace_back(p, stage.backward, stage.axes, nodes_of(stage.shares));
  }
  for (int n = 0; n < std::ssize(score.program); ++n) {
    if (score.program[n].op == TRUEATTN_OP_SCORE) score_node_ = n;
  }
  for (const functions::Array& array : plan_.arrays)
    arrays_.push_back({{p, array.axes}, functions::bytes_of(array.kind, sum_type(p.q.type))});
}

void Functions::take_memory(const Problem& p, int threads, Workspace& workspace) {
  constexpr i64 kSpareElements = 64;
  for (HoistedArray& array : arrays_)
    array.data = workspace.take<char>((array.layout.size() + kSpareElements) * array.element_bytes);
  size_t nodes = 0;
  size_t bytes = 0;
  for (const Routine& routine : routines_) {
    nodes = greater(nodes, routine.program().size());
    bytes = greater(bytes, routine.register_bytes());
  }
  const i64 shares = std::ssize(plan_.score.shares);
  const int heads = lesser(p.group_size(), kMaxRunLanes);
  workers_.clear();
  for (int worker = 0; worker < threads; ++worker) {
    workers_.push_back({{workspace, plan_.mask.program.size(), routines_[kMask].register_bytes()},
                        {workspace, nodes, bytes},
                        SumCache(workspace),
                        {workspace.take<functions::Layout::OfEntry>(shares),
                         workspace.take<double>(shares * heads * ShareBuffers::kWindow), heads}});
  }
  if (d_tables_.present) take_sums(p, workspace);
}

void Functions::take_sums(const Problem& p, Workspace& workspace) {
  const Extents extents = extents_of(p, "R").stored_by(d_tables_);
  table_totals_ = take_array(workspace, DType::kFloat64, extents);
  const functions::Range read = functions::span_of_loads(plan_.score);
  first_read_ = read.low;
  read_span_ = read.high + 1 - read.low;
  sum_count_ = extents.batch.count() * read_span_;
  gradients_.assign(arrays_.size(), {});
  for (const Share& share : plan_.score.shares) {
    if (share.array < 0 || functions::is_by_pair(plan_.arrays[share.array].axes)) continue;
    if (gradients_[share.array].first_sum >= 0) continue;
    gradients_[share.array].first_sum = sum_count_;
    sum_count_ += arrays_[share.array].layout.size();
  }
  sums_ = workspace.take<char>(sum_count_ * exact_sum_bytes(sum_type(p.q.type)));
  for (size_t n = 0; n < arrays_.size(); ++n)
    gradients_[n].totals = workspace.take<char>(bytes_of_totals(n));
}

i64 Functions::bytes_of_totals(size_t array) const {
  if (!plan_.arrays[array].has_gradient) return 0;
  const bool is_by_pair = functions::is_by_pair(plan_.arrays[array].axes);
  return arrays_[array].layout.size() *
         (is_by_pair ? arrays_[array].element_bytes : i64{sizeof(double)});
}

i64 Functions::first_sum(const Entry& b, const functions::Table& table) const {
  return table_totals_.offset(b) / table_length_ * read_span_ + table.start - first_read_;
}

void Functions::begin(const Problem& p, const Context& context) {
  for (size_t stage = 0; stage < plan_.stages.size() && has_pairs(p); ++stage)
    run_stage(p, stage, context);
  if (!d_tables_.present) return;
  std::fill_n(static_cast<double*>(table_totals_.data),
              extents_of(p, "R").stored_by(d_tables_).count(), 0);
  const DType real = sum_type(p.q.type);
  std::fill_n(sums_, sum_count_ * exact_sum_bytes(real), 0);
  for (Worker& worker : workers_) worker.sums.begin(sums_, real);
  for (size_t n = 0; n < arrays_.size(); ++n)
    std::fill_n(static_cast<char*>(gradients_[n].totals), bytes_of_totals(n), 0);
}

void Functions::run_stage(const Problem& p, size_t index, const Context& context) const {
  constexpr double kOperationsPerLane = 20;
  const functions::Stage& stage = plan_.stages[index];
  const Runs runs(p, stage.axes);
  const auto lanes = static_cast<double>(arrays_[stage.stores[0].array].layout.size());
  const int threads =
      thread_count(context, lesser<i64>(runs.tasks(), std::ssize(workers_)),
                   kOperationsPerLane * lanes * static_cast<double>(stage.forward.size()));
  parallel_for(threads, Subnormals::kFlush, runs.tasks(), [&](i64 task, int worker) {
    const Entry b = p.entry(runs.entry(task));
    const Machine machine(p, b, routine_of(index, false), arrays_, directions_,
                          workers_[worker].for_score);
    const functions::Layout::OfEntry place = arrays_[stage.stores[0].array].layout.of(p, b);
    runs.visit(task, b, [&](int head, int query, int key, int count) {
      machine.run(head, query, key, count);
      for (const functions::Store& store : stage.stores) {
        const HoistedArray& array = arrays_[store.array];
        std::memcpy(array.data + place(head, query, key) * array.element_bytes,
                    machine[store.node].data, size_t{1} * count * array.element_bytes);
      }
    });
  });
}

template <class Real>
void Functions::pull_back(const Problem& p) const {
  const auto* const sums = reinterpret_cast<const ExactSum<Real>*>(sums_);
  const i64 entries = stored_batch(d_tables_, p.batch).count();
  auto* const totals = static_cast<double*>(table_totals_.data);
  for (i64 n = 0; n < entries * read_span_; ++n)
    totals[n / read_span_ * table_length_ + first_read_ + n % read_span_] = sums[n].value();
  for (size_t array = 0; array < arrays_.size(); ++array) {
    const ArrayGradient& gradient = gradients_[array];
    for (i64 n = 0; gradient.first_sum >= 0 && n < arrays_[array].layout.size(); ++n)
      static_cast<double*>(gradient.totals)[n] = sums[gradient.first_sum + n].value();
  }
  for (size_t stage = plan_.stages.size(); stage-- > 0 && has_pairs(p);)
    differentiate_stage<Real>(p, stage);
}

template <class Real>
void Functions::differentiate_stage(const Problem& p, size_t index) const {
  const functions::Stage& stage = plan_.stages[index];
  const Runs runs(p, stage.axes);
  for (i64 task = 0; task < runs.tasks() && !stage.shares.empty(); ++task) {
    const Entry b = p.entry(runs.entry(task));
    const Machine machine(p, b, routine_of(index, true), arrays_, directions_,
                          workers_[0].for_score);
    const functions::Layout::OfEntry place = arrays_[stage.stores[0].array].layout.of(p, b);
    const auto give_gradients = [&](i64 first, int count) {
      for (int n = 0; n < std::ssize(stage.backward); ++n) {
        if (stage.backward[n].op != functions::kGradient) continue;
        const void* const totals = gradients_[stage.backward[n].value].totals;
        auto* const to = static_cast<Real*>(machine.register_of(n));
        if (functions::is_by_pair(stage.axes)) {
          std::copy_n(static_cast<const Real*>(totals) + first, count, to);
        } else {
          std::copy_n(static_cast<const double*>(totals) + first, count, to);
        }
      }
    };
    const auto add_to_table = [&](const Share& share, int count) {
      double* const table =
          static_cast<double*>(table_totals_.data) + table_totals_.offset(b) + share.table.start;
      const Lanes terms = machine[share.node];
      for_each_element(machine, share, count,
                       [&](int lane, int element) { table[element] += *terms.at<Real>(lane); });
    };
    runs.visit(task, b, [&](int head, int query, int key, int count) {
      give_gradients(place(head, query, key), count);
      machine.run(head, query, key, count);
      for (const Share& share : stage.shares) {
        if (share.array < 0) {
          add_to_table(share, count);
          continue;
        }
        const functions::Layout::OfEntry to = arrays_[share.array].layout.of(p, b);
        const bool by_query = (stage.axes & functions::kTokens) == functions::kQuery;
        const i64 step = by_query ? to.query_stride : to.key_stride;
        double* const totals =
            static_cast<double*>(gradients_[share.array].totals) + to(head, query, key);
        const Lanes terms = machine[share.node];
        for (int lane = 0; lane < count; ++lane) totals[lane * step] += *terms.at<Real>(lane);
      }
    });
  }
}

void Functions::finish(const Problem& p) const {
  if (!d_tables_.present) return;
  // One thread keeps the order. This is linear in the tokens, or in the tables.
  parallel_for(1, Subnormals::kFlush, 1, [&](i64 /*task*/, int /*worker*/) {
    p.q.type == DType::kFloat64 ? pull_back<double>(p) : pull_back<float>(p);
    const BatchShape batch = stored_batch(d_tables_, p.batch);
    for (i64 entry = 0; entry < batch.count(); ++entry) {
      const BatchIndex b = batch.index(entry);
      const Line to{d_tables_.address(b), d_tables_.type, d_tables_.stride[0]};
      const double* const totals =
          static_cast<double*>(table_totals_.data) + table_totals_.offset(b);
      for (i64 n = 0; n < table_length_; ++n) to.set(n, totals[n]);
    }
  });
}

FunctionPreparation::FunctionPreparation(const Problem& p, const Derivatives& derivatives,
                                         int threads, Workspace& workspace)
    : derivatives_(derivatives), threads_(threads) {
  if (!p.has_functions()) return;
  functions_ = std::make_unique<Functions>(p, derivatives, functions::bounds_without_data(p));
  bytes_ = bytes_of(p, *functions_);
  memory_ = workspace.take<char>(static_cast<i64>(bytes_));
}

size_t FunctionPreparation::bytes_of(const Problem& p, Functions& functions) const {
  Workspace counter;
  functions.take_memory(p, threads_, counter);
  return counter.bytes();
}

const Functions* FunctionPreparation::run(Problem& p, const Context& context) {
  if (!functions_) return nullptr;
  if (has_telling_data(p) && has_pairs(p)) {
    auto informed = std::make_unique<Functions>(p, derivatives_, bounds_from_data(p));
    if (bytes_of(p, *informed) <= bytes_) functions_ = std::move(informed);
  }
  Workspace workspace({context.device, memory_, bytes_, nullptr, 0});
  functions_->take_memory(p, threads_, workspace);
  functions_->begin(p, context);
  p.window_left = functions_->plan().window_left;
  p.window_right = functions_->plan().window_right;
  return functions_.get();
}

}  // namespace trueattn::cpu
