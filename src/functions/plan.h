// What a back end runs for a call's functions.
//
// Whatever depends on less than a whole pair and its score is hoisted: a stage computes it once,
// into an array by entry, head, query, key or diagonal. The kernels run only what is left.
#pragma once

#include "attention/derivatives.h"
#include "formulas/attention/tangent.h"
#include "functions/lowering.h"

namespace trueattn::functions {

struct Array {
  Axes axes;
  Kind kind;
  bool has_gradient = false;
};

// Where a node's value is added in the backward pass: to an array's gradient, or else to the real
// tables' at a row and a column.
struct Share {
  int node;
  int array = -1;
  Table table{};
  int row = -1, column = -1;
  int weight = ShareWeight::kOfLogit;
};

struct Store {
  int node, array;
};

// It reads only the arrays of earlier stages.
struct Stage {
  Axes axes;
  Program forward;
  std::vector<Store> stores;
  Program backward;
  std::vector<Share> shares;
};

// What is left for each pair. A program is empty if there is no such function.
struct Mask {
  Program program;
  int result = -1;
};

struct Score {
  Program program;
  int result = -1;
  bool is_added = false;  // The result is added to the score, and does not replace it.
  // Derivatives of the logit, in the passes that need them.
  int slope = -1;  // By the score; -1 where it would be 1.
  std::array<int, HigherDerivative::kCount> higher{-1, -1, -1, -1, -1, -1};  // -1 where it is 0.
  std::vector<Share> shares;
};

struct Plan {
  // The problem's, narrowed to what the mask function may leave visible.
  i64 window_left, window_right;
  std::vector<Array> arrays;
  std::vector<Stage> stages;
  Mask mask;
  Score score;
};

Plan make_plan(const Problem& p, const Derivatives& derivatives, const Bounds& bounds);

// The part of the real tables that the score's shares reach; empty if they go to arrays alone.
Range span_of_loads(const Score& score);

}  // namespace trueattn::functions
