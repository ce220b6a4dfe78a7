#include "functions/linear_form.h"

#include <algorithm>

#include "formulas/functions/operations.h"

namespace trueattn::functions {

LinearForm::LinearForm(const Graph& graph, int node) {
  if (graph[node].is_constant()) {
    constant_ = graph[node].value;
  } else {
    terms_[count_++] = {node, 1};
  }
}

i64 LinearForm::factor_of(int node) const {
  for (int n = 0; n < count_; ++n) {
    if (terms_[n].node == node) return terms_[n].factor;
  }
  return 0;
}

bool LinearForm::add(Term term) {
  int n = 0;
  while (n < count_ && terms_[n].node != term.node) ++n;
  if (n == std::ssize(terms_)) return false;
  if (n == count_) terms_[count_++] = {term.node, 0};
  terms_[n].factor = operations::add(terms_[n].factor, term.factor);
  if (terms_[n].factor == 0) terms_[n] = terms_[--count_];
  return true;
}

LinearForm LinearForm::times(i64 factor) const {
  LinearForm product;
  product.constant_ = operations::multiply(constant_, factor);
  for (int n = 0; n < count_; ++n)
    product.add({terms_[n].node, operations::multiply(terms_[n].factor, factor)});
  return product;
}

std::optional<LinearForm> LinearForm::plus(const LinearForm& other) const {
  LinearForm sum = *this;
  sum.constant_ = operations::add(constant_, other.constant_);
  for (int n = 0; n < other.count_; ++n) {
    if (!sum.add(other.terms_[n])) return std::nullopt;
  }
  return sum;
}

LinearForm LinearForm::with_distance(const Graph& graph, int query, int key, int distance) const {
  const i64 factor = factor_of(key);
  if (factor == 0 || factor_of(query) != operations::negate(factor)) return *this;
  LinearForm rest = *this;
  rest.add({query, factor});
  rest.add({key, operations::negate(factor)});
  return *rest.plus(LinearForm(graph, distance).times(factor));
}

bool LinearForm::has_tokens_only_in(const Graph& graph, int node) const {
  return std::all_of(terms_.begin(), terms_.begin() + count_, [&](const Term& term) {
    return term.node == node || (graph[term.node].axes & kTokens) == 0;
  });
}

int LinearForm::build(Graph& graph) const {
  const auto extend = [&](int sum, int node, i64 factor) {
    if (factor == -1) return graph.apply(TRUEATTN_OP_SUBTRACT, sum, node);
    const int term =
        factor == 1 ? node : graph.apply(TRUEATTN_OP_MULTIPLY, node, graph.integer(factor));
    return graph.apply(TRUEATTN_OP_ADD, sum, term);
  };
  // The terms without tokens join the first group that has some.
  int total = -1;
  int group = graph.integer(constant_);
  for (const Axes tokens : {0, kDiagonal, kQuery, kKey, kPair}) {
    bool is_used = false;
    for (int n = 0; n < count_; ++n) {
      if ((graph[terms_[n].node].axes & kTokens) != tokens) continue;
      group = extend(group, terms_[n].node, terms_[n].factor);
      is_used = tokens != 0;
    }
    if (!is_used) continue;
    total = total < 0 ? group : extend(total, group, 1);
    group = graph.integer(0);
  }
  return total < 0 ? group : total;
}

}  // namespace trueattn::functions
