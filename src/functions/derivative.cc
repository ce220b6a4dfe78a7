#include "functions/derivative.h"

#include <numbers>

namespace trueattn::functions {
namespace {

// A node with operators, so that the rules read as formulas.
struct Term {
  Graph& graph;
  int node;

  Term apply(int op) const { return {graph, graph.apply(op, node)}; }
  Term apply(int op, Term y) const { return {graph, graph.apply(op, node, y.node)}; }
  Term real(double x) const { return {graph, graph.real(x)}; }
  Term choose(Term x, Term y) const {
    return {graph, graph.apply(TRUEATTN_OP_WHERE, node, x.node, y.node)};
  }

  Term operator-() const { return apply(TRUEATTN_OP_NEGATE); }
  Term operator+(Term y) const { return apply(TRUEATTN_OP_ADD, y); }
  Term operator-(Term y) const { return apply(TRUEATTN_OP_SUBTRACT, y); }
  Term operator*(Term y) const { return apply(TRUEATTN_OP_MULTIPLY, y); }
  Term operator/(Term y) const { return apply(TRUEATTN_OP_DIVIDE, y); }
  Term operator<(Term y) const { return apply(TRUEATTN_OP_LESS, y); }
  Term equals(Term y) const { return apply(TRUEATTN_OP_EQUAL, y); }
};

// The derivative of `result` by its operand `which`, which is `x` or `y`.
Term slope(int op, int which, Term result, Term x, Term y) {
  const Term zero = x.real(0);
  const Term one = x.real(1);
  const Term own = which == 0 ? x : y;
  const Term other = which == 0 ? y : x;
  switch (op) {
    case TRUEATTN_OP_SUBTRACT:
      return which == 0 ? one : -one;
    case TRUEATTN_OP_NEGATE:
      return -one;
    case TRUEATTN_OP_MULTIPLY:
    case kChain:
      return other;
    case TRUEATTN_OP_DIVIDE:
      return which == 0 ? one / y : -(result / y);
    case TRUEATTN_OP_FLOOR_REMAINDER:
      return which == 0 ? one : -x.apply(TRUEATTN_OP_FLOOR_DIVIDE, y);
    case TRUEATTN_OP_TRUNC_REMAINDER:
      return which == 0 ? one : -x.apply(TRUEATTN_OP_TRUNC_DIVIDE, y);
    case TRUEATTN_OP_POWER:
      if (which == 0) return y.apply(kChain, x.apply(TRUEATTN_OP_POWER, y - one));
      return x.equals(zero).choose(zero, result * x.apply(TRUEATTN_OP_LOG));
    case TRUEATTN_OP_MINIMUM:
    case TRUEATTN_OP_MAXIMUM:
      return x.equals(y).choose(x.real(0.5), own.equals(result).apply(TRUEATTN_OP_TO_REAL));
    case TRUEATTN_OP_ABS:
      return ((zero < x) - (x < zero)).apply(TRUEATTN_OP_TO_REAL);
    case TRUEATTN_OP_EXP:
      return result;
    case TRUEATTN_OP_EXP2:
      return result * x.real(std::numbers::ln2);
    case TRUEATTN_OP_EXPM1:
      return x.apply(TRUEATTN_OP_EXP);
    case TRUEATTN_OP_LOG:
      return one / x;
    case TRUEATTN_OP_LOG2:
      return x.real(std::numbers::log2e) / x;
    case TRUEATTN_OP_LOG1P:
      return one / (one + x);
    case TRUEATTN_OP_SQRT:
      return x.real(0.5) / result;
    case TRUEATTN_OP_RSQRT:
      return x.real(-0.5) * result / x;
    case TRUEATTN_OP_TANH:
      return one - result * result;
    case TRUEATTN_OP_SIGMOID:
      return result * (one - result);
    case TRUEATTN_OP_ERF:
      return x.real(2 * std::numbers::inv_sqrtpi) * (-(x * x)).apply(TRUEATTN_OP_EXP);
    case TRUEATTN_OP_SIN:
      return x.apply(TRUEATTN_OP_COS);
    case TRUEATTN_OP_COS:
      return -x.apply(TRUEATTN_OP_SIN);
    default:
      return one;
  }
}

bool is_flat(int op) {
  return op == TRUEATTN_OP_STOP_GRADIENT || op == TRUEATTN_OP_FLOOR ||
         op == TRUEATTN_OP_FLOOR_DIVIDE || op == TRUEATTN_OP_TRUNC_DIVIDE;
}

// A step of either mode: `x` times the derivative of node `n` by its operand `which`.
int times_slope(Graph& graph, int n, int which, int x) {
  const Node node = graph[n];
  const Term gradient{graph, x};
  if (node.op == TRUEATTN_OP_WHERE) {
    const Term condition{graph, node.in[0]};
    const Term zero = gradient.real(0);
    return (which == 1 ? condition.choose(gradient, zero) : condition.choose(zero, gradient)).node;
  }
  const Term factor = slope(node.op, which, {graph, n}, {graph, node.in[0]}, {graph, node.in[1]});
  const Term product = gradient.apply(kChain, factor);
  if (node.op != kChain || which == 0) return product.node;
  // Where a chain ignores its slope, it ignores how that moves too.
  const Term zero = gradient.real(0);
  return factor.equals(zero).choose(zero, product).node;
}

}  // namespace

std::vector<Cotangent> differentiate(Graph& graph, const std::vector<Cotangent>& results,
                                     const std::function<bool(int)>& stops, bool by_tables) {
  std::vector<int> gradients(graph.size(), -1);
  const auto moves = [&](int n) {
    return n >= 0 && graph[n].kind == Kind::kReal &&
           (graph[n].axes == kEverything || (by_tables && graph[n].is_trained));
  };
  const auto add = [&](int n, int share) {
    gradients[n] = gradients[n] < 0 ? share : graph.apply(TRUEATTN_OP_ADD, gradients[n], share);
  };
  for (const auto& [node, gradient] : results) {
    if (moves(node)) add(node, gradient);
  }
  std::vector<Cotangent> sources;
  for (int n = static_cast<int>(gradients.size()) - 1; n >= 0; --n) {
    if (gradients[n] < 0) continue;
    const Node node = graph[n];
    if (stops(n) || node.op == TRUEATTN_OP_SCORE || node.is_load()) {
      if (!node.is_load() || (by_tables && node.is_trained)) sources.push_back({n, gradients[n]});
      continue;
    }
    for (int which = 0; which < 3 && !is_flat(node.op); ++which) {
      if (moves(node.in[which])) add(node.in[which], times_slope(graph, n, which, gradients[n]));
    }
  }
  return sources;
}

int motion_of(Graph& graph, int result, int direction) {
  std::vector<int> motions(result + 1, -1);
  for (int n = 0; n <= result; ++n) {
    const Node node = graph[n];
    if (!node.is_trained || is_flat(node.op)) continue;
    if (node.is_load()) motions[n] = graph.tangent_of_load(n, direction);
    for (int which = 0; which < 3; ++which) {
      if (node.in[which] < 0 || motions[node.in[which]] < 0) continue;
      const int term = times_slope(graph, n, which, motions[node.in[which]]);
      motions[n] = motions[n] < 0 ? term : graph.apply(TRUEATTN_OP_ADD, motions[n], term);
    }
  }
  return motions[result];
}

}  // namespace trueattn::functions
