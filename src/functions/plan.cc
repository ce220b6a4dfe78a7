#include "functions/plan.h"

#include <algorithm>

#include "base/floating_point_mode.h"
#include "functions/derivative.h"
#include "functions/ranges.h"

namespace trueattn::functions {
namespace {

// Copies the nodes that `results` need, and renumbers those. array_of(node) is the hoisted array
// that stands for a node, or -1.
template <class ArrayOf>
Program extract(const Graph& graph, const std::vector<int*>& results, const ArrayOf& array_of) {
  constexpr int kUnused = -1, kNeeded = 0;
  std::vector<int> places(graph.size(), kUnused);
  for (const int* result : results) places[*result] = kNeeded;
  size_t count = 0;
  for (int n = graph.size() - 1; n >= 0; --n) {
    if (places[n] == kUnused) continue;
    ++count;
    if (array_of(n) >= 0) continue;
    for (const int operand : graph[n].in) {
      if (operand >= 0) places[operand] = kNeeded;
    }
  }
  Program program;
  program.reserve(count);
  for (int n = 0; n < graph.size(); ++n) {
    if (places[n] == kUnused) continue;
    places[n] = static_cast<int>(program.size());
    Node& node = program.emplace_back(graph[n]);
    if (const int array = array_of(n); array >= 0)
      node = {kHoisted, {-1, -1, -1}, array, {}, node.kind, node.axes, node.is_trained, node.range};
    for (int& operand : node.in) operand = operand < 0 ? operand : places[operand];
  }
  for (int* result : results) *result = places[*result];
  return program;
}

Range distances_in(i64 left, i64 right) {
  return {left == kUnbounded ? LLONG_MIN : -left, right == kUnbounded ? LLONG_MAX : right};
}

// Causality and windows, however they are written, become the kernels' own.
bool narrow_window(const Lowered& lowered, Plan& plan) {
  if ((lowered.graph[lowered.mask].axes & (kDiagonal | kKey)) == 0) return false;
  int result = lowered.mask;
  const Program mask = extract(lowered.graph, {&result}, [](int /*node*/) { return -1; });
  if (std::ranges::find(mask, int{kDistance}, &Node::op) == mask.end()) return false;
  std::vector<Range> ranges(mask.size());
  bool is_narrower = false;
  const auto narrow = [&](i64 sign, i64 farthest, i64& bound) {
    const auto hides_beyond = [&](i64 distance) {
      const Range beyond = Range{sign * farthest, sign * farthest}.with(
          {sign * (distance + 1), sign * (distance + 1)});
      find_ranges(mask, ranges.data(),
                  [&](const Node& node) { return node.op == kDistance ? beyond : node.range; });
      return ranges[result] == Range{0, 0};
    };
    if (farthest <= 0 || !hides_beyond(farthest - 1)) return;
    i64 most = farthest - 1;
    for (i64 least = 0; least < most;) {
      const i64 middle = least == 0 ? 0 : (least + most) / 2;
      hides_beyond(middle) ? most = middle : least = middle + 1;
    }
    bound = bound == kUnbounded ? most : lesser(bound, most);
    is_narrower = true;
  };
  narrow(-1, -lowered.distances.low, plan.window_left);
  narrow(1, lowered.distances.high, plan.window_right);
  return is_narrower;
}

class Planner {
 public:
  Planner(const Problem& p, const Derivatives& derivatives, Lowered& lowered, Plan& plan)
      : p_(p),
        directions_(derivatives.directions),
        order_(derivatives.order() + (derivatives.gradients != nullptr ? 1 : 0)),
        trains_(derivatives.gradients != nullptr && derivatives.gradients->d_real_tables.present),
        g_(lowered.graph),
        plan_(plan) {
    Score& score = plan.score;
    if (g_[lowered.score].op != TRUEATTN_OP_SCORE) {
      const int addend = addend_of(lowered.score);
      score.is_added = addend >= 0;
      score.result = score.is_added ? addend : lowered.score;
    }
    if (g_[lowered.mask].range != Range{1, 1}) plan.mask.result = lowered.mask;
  }

  void run() {
    if (plan_.score.result >= 0) add_motions();
    choose_arrays();
    if (plan_.mask.result >= 0) {
      plan_.mask.program =
          extract(g_, {&plan_.mask.result}, [&](int n) { return array_read_by(kPair, n); });
    }
    if (plan_.score.result >= 0) plan_score();
    // Later stages first, since they tell which earlier arrays have a gradient.
    std::vector<Axes> all_axes;
    for (const Array& array : plan_.arrays) all_axes.push_back(array.axes);
    std::ranges::sort(all_axes);
    all_axes.erase(std::unique(all_axes.begin(), all_axes.end()), all_axes.end());
    plan_.stages.resize(all_axes.size());
    for (size_t n = all_axes.size(); n-- > 0;) plan_stage(all_axes[n], plan_.stages[n]);
  }

 private:
  // The x of score + x, if it does not depend on the score, and else -1.
  int addend_of(int logit) {
    const Node node = g_[logit];
    const auto is_score = [&](int i) {
      return g_[node.in[i]].op == TRUEATTN_OP_SCORE && g_[node.in[1 - i]].axes != kEverything;
    };
    if (node.op == TRUEATTN_OP_SUBTRACT && is_score(0)) return negated(node.in[1]);
    if (node.op != TRUEATTN_OP_ADD) return -1;
    return is_score(0) ? node.in[1] : is_score(1) ? node.in[0] : -1;
  }

  // Of a product, the factor that is hoisted further takes the sign.
  int negated(int x) {
    if (g_[x].op != TRUEATTN_OP_MULTIPLY) return g_.apply(TRUEATTN_OP_NEGATE, x);
    auto [first, second, unused] = g_[x].in;
    if (g_[second].axes < g_[first].axes) std::swap(first, second);
    return g_.apply(TRUEATTN_OP_MULTIPLY, g_.apply(TRUEATTN_OP_NEGATE, first), second);
  }

  // These come before the arrays are chosen, so that they are hoisted like the function itself.
  void add_motions() {
    auto& higher = plan_.score.higher;
    const auto along = [&](int direction, int node) {
      const bool moves = node >= 0 && direction < std::ssize(directions_) &&
                         directions_[direction].t_real_tables.present;
      return moves ? motion_of(g_, node, direction) : -1;
    };
    for (int n = 0; n < kMaxDirections; ++n)
      higher[HigherDerivative::kMotion + n] = along(n, plan_.score.result);
    higher[HigherDerivative::kSecondMotion] = along(1, higher[HigherDerivative::kMotion]);
  }

  // An array by pair must be no larger than q and serve several times, or than the tables it reads.
  bool is_worth_keeping(Axes axes) const {
    if (p_.packed || axes == kEverything) return false;
    const i64 size = Layout(p_, axes).size();
    const i64 rows = p_.batch.count() * p_.heads * p_.q_len;
    const bool serves_again = size <= rows * p_.kv_len / 2 && size / p_.dim <= rows;
    return serves_again || size <= p_.functions.table_length[0];
  }

  int array_of(int n) const { return n < std::ssize(arrays_) ? arrays_[n] : -1; }

  // A stage by token computes the indices, and what has no token, by itself. Only the score reads
  // arrays by pair: a mask's parts tell more about a tile than the whole, and take less reading.
  bool is_read_by(Axes reader, int n) const {
    const Node& node = g_[n];
    if (node.is_constant() || node.axes == reader) return false;
    if (is_by_pair(reader)) return reader == kEverything || !is_by_pair(node.axes);
    return (node.axes & kTokens) != 0 && node.in[0] >= 0;
  }

  int array_read_by(Axes reader, int n) const { return is_read_by(reader, n) ? array_of(n) : -1; }

  void choose_arrays() {
    // The axes of each stage that computes the node, as a set. The mask counts as kPair.
    std::vector<u64> computed_by(g_.size());
    arrays_.assign(g_.size(), -1);
    const auto need = [&](Axes reader, int n) {
      if (n < 0) return;
      const Node& node = g_[n];
      const bool is_kept =
          is_read_by(reader, n) && (!is_by_pair(node.axes) || is_worth_keeping(node.axes));
      computed_by[n] |= u64{1} << (is_kept ? node.axes : reader);
      if (!is_kept || arrays_[n] >= 0) return;
      arrays_[n] = static_cast<int>(plan_.arrays.size());
      plan_.arrays.push_back({node.axes, node.kind});
      nodes_.push_back(n);
    };
    need(kPair, plan_.mask.result);
    need(kEverything, plan_.score.result);
    for (const int motion : plan_.score.higher) need(kEverything, motion);
    for (int n = g_.size() - 1; n >= 0; --n) {
      for (u64 readers = computed_by[n]; readers != 0; readers &= readers - 1) {
        for (const int operand : g_[n].in) need(__builtin_ctzll(readers), operand);
      }
    }
  }

  // Returns the gradient of the score, or -1.
  int find_shares(Axes axes, const std::vector<Cotangent>& seeds, std::vector<Share>& shares,
                  int weight = ShareWeight::kOfLogit) {
    int of_score = -1;
    const auto stops = [&](int n) { return array_read_by(axes, n) >= 0; };
    for (const auto& [n, gradient] : differentiate(g_, seeds, stops, trains_)) {
      if (stops(n)) {
        plan_.arrays[array_of(n)].has_gradient = true;
        shares.push_back({gradient, array_of(n), {}, -1, -1, weight});
      } else if (g_[n].is_load()) {
        shares.push_back({gradient, -1, g_[n].table, g_[n].in[0], g_[n].in[1], weight});
      } else {
        of_score = gradient;
      }
    }
    return of_score;
  }

  static void add_results(std::vector<Share>& shares, std::vector<int*>& results) {
    for (Share& share : shares) {
      results.push_back(&share.node);
      if (share.array < 0) results.insert(results.end(), {&share.row, &share.column});
    }
  }

  void plan_score() {
    Score& score = plan_.score;
    const auto slope_of = [&](int node, int weight) {
      return node < 0 ? -1 : find_shares(kEverything, {{node, g_.real(1)}}, score.shares, weight);
    };
    if (order_ > 0) {
      const int slope = slope_of(score.result, ShareWeight::kOfLogit);
      if (!score.is_added && slope != g_.real(1)) score.slope = slope < 0 ? g_.real(0) : slope;
    }
    if (order_ > 1) {
      score.higher[HigherDerivative::kCurvature] = slope_of(score.slope, ShareWeight::kOfSlope);
      for (int n = 0; n < kMaxDirections; ++n) {
        score.higher[HigherDerivative::kMotionOfSlope + n] =
            slope_of(score.higher[HigherDerivative::kMotion + n], ShareWeight::kOfMotion);
      }
    }
    std::vector<int*> results{&score.result};
    add_results(score.shares, results);
    if (score.slope >= 0) results.push_back(&score.slope);
    for (int& node : score.higher) {
      if (node >= 0) results.push_back(&node);
    }
    score.program = extract(g_, results, [&](int n) { return array_read_by(kEverything, n); });
  }

  void plan_stage(Axes axes, Stage& stage) {
    stage.axes = axes;
    std::vector<Cotangent> seeds;
    for (int array = 0; array < std::ssize(nodes_); ++array) {
      if (plan_.arrays[array].axes != axes) continue;
      stage.stores.push_back({nodes_[array], array});
      if (plan_.arrays[array].has_gradient)
        seeds.push_back({nodes_[array], g_.leaf(kGradient, Kind::kReal, axes, {}, array)});
    }
    const auto array_read = [&](int n) { return array_read_by(axes, n); };
    std::vector<int*> results;
    for (Store& store : stage.stores) results.push_back(&store.node);
    stage.forward = extract(g_, results, array_read);
    if (seeds.empty()) return;
    results.clear();
    find_shares(axes, seeds, stage.shares);
    add_results(stage.shares, results);
    stage.backward = extract(g_, results, array_read);
  }

  const Problem& p_;
  std::span<const Tangents> directions_;
  int order_;  // Of the derivatives that the pass takes.
  bool trains_;
  Graph& g_;
  Plan& plan_;
  std::vector<int> arrays_;  // By node.
  std::vector<int> nodes_;   // By array.
};

}  // namespace

Plan make_plan(const Problem& p, const Derivatives& derivatives, const Bounds& bounds) {
  const FloatingPointMode mode;
  Plan plan{p.window_left, p.window_right, {}, {}, {}, {}};
  Lowering how{distances_in(p.window_left, p.window_right), true, differs_by_entry(p.real_tables)};
  if (derivatives.gradients != nullptr)
    how.tables_differ_by_entry |= differs_by_entry(derivatives.gradients->d_real_tables);
  for (const Tangents& direction : derivatives.directions)
    how.tables_differ_by_entry |= differs_by_entry(direction.t_real_tables);
  Lowered lowered = lower(p, bounds, how);
  if (narrow_window(lowered, plan) || p.q_positions.present) {
    how.distances = distances_in(plan.window_left, plan.window_right);
    how.has_diagonals = !p.q_positions.present;
    lowered = lower(p, bounds, how);
  }
  Planner(p, derivatives, lowered, plan).run();
  return plan;
}

Range span_of_loads(const Score& score) {
  Range span = kNoIntegers;
  for (const Share& share : score.shares) {
    if (share.array < 0)
      span = span.with({share.table.start, share.table.start + share.table.size() - 1});
  }
  return span.low <= span.high ? span : Range{0, -1};
}

}  // namespace trueattn::functions
