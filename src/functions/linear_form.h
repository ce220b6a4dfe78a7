// An integer as a constant plus multiples of nodes. Regrouping the terms is exact, since integers
// wrap around, and it leaves the least to be computed for each pair.
#pragma once

#include <optional>

#include "functions/graph.h"

namespace trueattn::functions {

class LinearForm {
 public:
  LinearForm() = default;
  LinearForm(const Graph& graph, int node);

  LinearForm times(i64 factor) const;
  // Nothing if the sum has too many terms.
  std::optional<LinearForm> plus(const LinearForm& other) const;
  // With `distance` in place of `key` less `query`.
  LinearForm with_distance(const Graph& graph, int query, int key, int distance) const;

  bool has_tokens_only_in(const Graph& graph, int node) const;

  int build(Graph& graph) const;

 private:
  struct Term {
    int node;
    i64 factor;
  };

  i64 factor_of(int node) const;
  bool add(Term term);

  i64 constant_ = 0;
  std::array<Term, 6> terms_{};
  int count_ = 0;
};

}  // namespace trueattn::functions
