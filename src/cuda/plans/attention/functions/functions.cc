#include "cuda/plans/attention/functions/functions.h"

#include <algorithm>
#include <utility>

#include "attention/extents.h"
#include "cuda/plans/attention/scratch_limit.h"
#include "formulas/functions/exact_sum.h"

namespace trueattn::cuda {
namespace {

using functions::Share;

constexpr const char* kArraysFile = "cuda/kernels/attention/helpers/function_arrays.cuh";
constexpr const char* kGradientsFile = "cuda/kernels/attention/helpers/function_gradients.cuh";

bool reads_score(const functions::Program& program, int node) {
  return node >= 0 && program[node].axes == functions::kEverything;
}

// An operand whose offsets are `length` times each entry's number among those of `gradient`.
Operand entries_of(const Operand& gradient, const Problem& p, i64 length) {
  Workspace unused;
  return take_array(unused, DType::kBool, {stored_batch(gradient, p.batch), {length, 1, 1}});
}

}  // namespace

Functions::Functions(const Problem& p, const Derivatives& derivatives, Workspace& workspace)
    : p_(p) {
  if (!p.has_functions() || !has_pairs(p)) return;
  if (const Gradients* const gradients = derivatives.gradients) {
    d_tables_ = gradients->d_real_tables;
    owes_bias_its_slope_ = gradients->d_bias.present && derivatives.order() == 0;
  }
  plan_ = functions::make_plan(p, derivatives, functions::bounds_without_data(p));
  source_ = write_source(p, derivatives.directions, plan_);
  p_.window_left = plan_.window_left;
  p_.window_right = plan_.window_right;
  const functions::Score& score = plan_.score;
  FunctionList::Compiled& compiled = p_.functions.compiled;
  compiled.source = source_.of_pairs.c_str();
  compiled.masks = plan_.mask.result >= 0;
  compiled.mask_axes = compiled.masks ? plan_.mask.program[plan_.mask.result].axes : 0;
  compiled.scores = score.result >= 0;
  compiled.has_slope = score.slope >= 0;
  compiled.has_shares = !score.shares.empty();
  compiled.keeps_scores = owes_bias_its_slope_ && reads_score(score.program, score.slope);
  for (const Share& share : score.shares) {
    for (const int node : {share.node, share.row, share.column})
      compiled.keeps_scores |= reads_score(score.program, node);
  }
  take_memory(workspace);
}

void Functions::take_memory(Workspace& workspace) {
  const DType real = sum_type(p_.q.type);
  i64 bytes = 0;
  const auto take = [&](i64 count, int size) {
    return std::exchange(bytes, bytes + round_up(count * size, Workspace::kAlignment));
  };
  const auto size_of_array = [&](const functions::Array& array) {
    return functions::Layout(p_, array.axes).size();
  };
  take(std::ssize(source_.words), sizeof(u64));
  for (const functions::Array& array : plan_.arrays)
    arrays_.push_back(take(size_of_array(array), functions::bytes_of(array.kind, real)));
  first_sum_ = bytes;
  for (const functions::Array& array : plan_.arrays) {
    gradients_.push_back(
        take(array.has_gradient ? size_of_array(array) : 0,
             functions::is_by_pair(array.axes) ? size_of(real) : exact_sum_bytes(real)));
  }
  span_ = functions::span_of_loads(plan_.score);
  const i64 entries = d_tables_.present ? stored_batch(d_tables_, p_.batch).count() : 0;
  of_scores_ = take(entries * (span_.high + 1 - span_.low), exact_sum_bytes(real));
  const i64 most = greater<i64>(scratch_limit() / 4 / exact_sum_bytes(real), kHelperThreads);
  window_ = lesser(entries * p_.functions.table_length[0], most);
  of_stages_ = take(window_, exact_sum_bytes(real));
  p_.functions.compiled.memory = workspace.take<char>(bytes);
}

bool Functions::sums_pairs() const {
  return std::ranges::any_of(plan_.arrays, [](const functions::Array& array) {
    return array.has_gradient && functions::is_by_pair(array.axes);
  });
}

Kernel Functions::kernel(const char* file, const char* entry) const {
  Kernel kernel(file, entry, kHelperThreads, 2);
  return kernel.set({{"kType", p_.q.type}, {"kPacked", p_.packed}})
      .define(source_.of_helpers.c_str());
}

void Functions::launch_over(const Stream& stream, const Kernel& kernel, size_t stage,
                            const ShareTarget& share) const {
  const functions::Axes axes = plan_.stages[stage].axes;
  const i64 entries = (axes & functions::kEntry) != 0 ? p_.batch.count() : 1;
  const int heads = (axes & functions::kHead) != 0 ? p_.heads : 1;
  const i64 mean = functions::Layout(p_, axes).size() / (entries * heads);
  const auto parts = static_cast<int>(clamped<i64>(ceil_div(mean, kHelperThreads), 1, 1 << 12));
  stream.launch(kernel, {entries * heads * parts}, 0,
                StageParameters{p_, static_cast<int>(stage), axes, heads, parts, share});
}

void Functions::begin(const Stream& stream) const {
  char* const memory = p_.functions.compiled.memory;
  const auto count = static_cast<int>(source_.words.size());
  for (int first = 0; first < count; first += WordsParameters::kMost) {
    WordsParameters part{
        reinterpret_cast<u64*>(memory) + first, lesser(count - first, WordsParameters::kMost), {}};
    for (int n = 0; n < part.count; ++n) {
      using Meaning = FunctionSource::Word::Meaning;
      const auto [meaning, value] = source_.words[first + n];
      part.words[n] = meaning == Meaning::kNumber
                          ? value
                          : (meaning == Meaning::kArray ? arrays_ : gradients_)[value];
    }
    stream.launch(Kernel(kArraysFile, "write_words", kHelperThreads), {}, 0, part);
  }
  for (size_t stage = 0; stage < plan_.stages.size(); ++stage)
    launch_over(stream, kernel(kArraysFile, "run_stage"), stage, {});
  stream.fill_bytes(memory + first_sum_, 0, of_stages_ - first_sum_);
}

// A share for the tables still lacks its sums.
ShareTarget Functions::target_of(int number, const Share& share) const {
  if (share.array < 0) return {number, -1, nullptr, 0, 0, {}};
  return {number,
          plan_.arrays[share.array].axes,
          p_.functions.compiled.memory + gradients_[share.array],
          0,
          0,
          {}};
}

void Functions::consume(const Stream& stream, const StoredScoresParameters& stored,
                        std::span<const Operand> weights) const {
  const Slab& slab = stored.arguments.slab;
  int number = 0;
  for (const Share& share : plan_.score.shares) {
    StoredScoresParameters own = stored;
    own.arguments.d_scores = weights[share.weight];
    ShareTarget target = target_of(number++, share);
    if (share.array < 0) {
      target.sums = p_.functions.compiled.memory + of_scores_;
      target.first = span_.low;
      target.count = LLONG_MAX;
      target.entries = entries_of(d_tables_, p_, span_.high + 1 - span_.low);
    }
    if (share.array < 0 || !functions::is_by_pair(target.axes)) {
      stream.launch(kernel(kGradientsFile, "sum_share"), {stored.order.count()}, 0,
                    ShareParameters{own, target});
      continue;
    }
    const i64 owners = ((target.axes & functions::kEntry) != 0 ? slab.batch.count() : 1) *
                       ((target.axes & functions::kHead) != 0 ? slab.heads : 1) * p_.q_len *
                       slab.keys;
    stream.launch(kernel(kGradientsFile, "sum_pair_share"), {ceil_div(owners, kHelperThreads)}, 0,
                  ShareParameters{own, target});
  }
  if (owes_bias_its_slope_ && p_.functions.compiled.has_slope)
    stream.launch(kernel(kGradientsFile, "apply_function_slope"), {stored.order.count()}, 0,
                  stored);
}

void Functions::finish(const Stream& stream) const {
  if (window_ == 0) return;
  char* const memory = p_.functions.compiled.memory;
  const BatchShape batch = stored_batch(d_tables_, p_.batch);
  const i64 length = p_.functions.table_length[0];
  const Operand entries = entries_of(d_tables_, p_, length);
  int end_number = static_cast<int>(plan_.score.shares.size());
  for (const functions::Stage& stage : plan_.stages)
    end_number += static_cast<int>(stage.shares.size());
  for (i64 first = 0; first < batch.count() * length; first += window_) {
    const i64 count = lesser(window_, batch.count() * length - first);
    stream.fill_bytes(memory + of_stages_, 0, count * exact_sum_bytes(sum_type(p_.q.type)));
    int number = end_number;
    for (size_t stage = plan_.stages.size(); stage-- > 0;) {
      const std::vector<Share>& shares = plan_.stages[stage].shares;
      for (auto share = shares.rbegin(); share != shares.rend(); ++share) {
        ShareTarget target = target_of(--number, *share);
        if (share->array < 0) target = {number, -1, memory + of_stages_, first, count, entries};
        if (share->array < 0 || first == 0)
          launch_over(stream, kernel(kGradientsFile, "sum_stage_share"), stage, target);
      }
    }
    round_exact_sums(stream, p_.q.type,
                     {d_tables_, batch, length, first, count, memory + of_stages_,
                      memory + of_scores_, span_.low, span_.high + 1 - span_.low});
  }
}

void round_exact_sums(const Stream& stream, DType type, const TableGradientParameters& sums) {
  Kernel kernel(kGradientsFile, "round_table_gradient", kHelperThreads, 2);
  stream.launch(kernel.set({{"kType", type}}), {ceil_div(sums.count, kHelperThreads)}, 0, sums);
}

}  // namespace trueattn::cuda
