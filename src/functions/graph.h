// Builds nodes, sharing equal ones and simplifying. No simplification changes a bit of a value, so
// a row's results do not depend on what the rest of its call lets be proven.
#pragma once

#include "functions/node.h"

namespace trueattn::functions {

class Graph {
 public:
  // `real` is the type of the sums.
  explicit Graph(DType real);

  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }

  int integer(i64 x);
  int real(double x);
  // A node without operands, or a constant if its range has one integer.
  int leaf(int op, Kind kind, Axes axes, Range range = {}, i64 value = 0);
  // `range` is that of the table's elements. `axes` are those that the table itself has.
  int load(int op, const Table& table, int row, int column, Axes axes, Range range);
  // The same element in a direction's tangent of the real tables.
  int tangent_of_load(int load, int direction);
  // Converts the operands as the operation needs.
  int apply(int op, int x, int y = -1, int z = -1);

  int to_real(int x);
  int to_bool(int x);

  // For what only the caller can prove.
  void narrow(int node, Range range) { nodes_[node].range = nodes_[node].range.clamped_to(range); }

 private:
  int add(Node node);
  int converted(int x, Kind kind);
  int apply_to_reals(int op, int x, int y);
  int apply_to_integers(int op, int x, int y, int z);
  int choose(int condition, int x, int y);
  // The operand that an operation on integers would return unchanged, or -1.
  int identity(int op, int x, int y, int z) const;

  bool is_float_;
  std::vector<Node> nodes_;
  // Lists of the nodes with the same last operand, in which an equal one is looked for.
  struct Links {
    int first_user = -1, next = -1;
  };
  std::vector<Links> links_;
  int first_leaf_ = -1;
};

}  // namespace trueattn::functions
