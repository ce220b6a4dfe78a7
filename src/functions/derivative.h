// Differentiation of a graph.
#pragma once

#include <functional>

#include "functions/graph.h"

namespace trueattn::functions {

struct Cotangent {
  int node, gradient;
};

// From the gradients of some results to those of the score, of the real loads, and of the nodes at
// which it `stops`. Unless `by_tables`, only the score's is made.
std::vector<Cotangent> differentiate(Graph& graph, const std::vector<Cotangent>& results,
                                     const std::function<bool(int)>& stops, bool by_tables);

// Forward mode: how a node moves as the real tables do along a direction, or -1 if it does not.
int motion_of(Graph& graph, int result, int direction);

}  // namespace trueattn::functions
