#include "functions/graph.h"

#include <algorithm>
#include <cmath>

#include "functions/ranges.h"

namespace trueattn::functions {
namespace {

Kind kind_for(Range range) { return range.is_within(kInt32s) ? Kind::kInt32 : Kind::kInt64; }

bool is_always_real(int op) {
  return op == TRUEATTN_OP_DIVIDE || op == kChain ||
         (op >= TRUEATTN_OP_TO_REAL && op <= TRUEATTN_OP_COS);
}

}  // namespace

Graph::Graph(DType real) : is_float_(real == DType::kFloat32) {
  constexpr size_t kUsualSize = 64;
  nodes_.reserve(kUsualSize);
  links_.reserve(kUsualSize);
}

int Graph::add(Node node) {
  const int last = std::ranges::max(node.in);
  int& first = last < 0 ? first_leaf_ : links_[last].first_user;
  for (int n = first; n >= 0; n = links_[n].next) {
    const Node& other = nodes_[n];
    if (other.op == node.op && other.value == node.value && other.in == node.in &&
        other.kind == node.kind && other.table == node.table) {
      return n;
    }
  }
  for (const int operand : node.in) {
    if (operand < 0) continue;
    node.axes = join(node.axes, nodes_[operand].axes);
    node.is_trained |= nodes_[operand].is_trained && node.kind == Kind::kReal &&
                       node.op != TRUEATTN_OP_STOP_GRADIENT && node.op != TRUEATTN_OP_FLOOR;
  }
  const int next = first;
  first = size();
  nodes_.push_back(node);
  links_.push_back({-1, next});
  return size() - 1;
}

int Graph::integer(i64 x) {
  return add({.op = TRUEATTN_OP_INTEGER, .value = x, .kind = kind_for({x, x}), .range = {x, x}});
}

int Graph::real(double x) {
  return add(
      {.op = TRUEATTN_OP_REAL, .value = bits_as<i64>(is_float_ ? static_cast<float>(x) : x)});
}

int Graph::leaf(int op, Kind kind, Axes axes, Range range, i64 value) {
  if (range.is_point()) return integer(range.low);
  return add({.op = op, .value = value, .kind = kind, .axes = axes, .range = range});
}

int Graph::load(int op, const Table& table, int row, int column, Axes axes, Range range) {
  const bool is_real = op == TRUEATTN_OP_LOAD_REAL;
  if (table.size() == 0) return is_real ? real(NAN) : integer(0);
  if (nodes_[row].range.low < 0 || nodes_[column].range.low < 0) range = range.with({0, 0});
  if (!is_real && range.is_point()) return integer(range.low);
  return add({.op = op,
              .in = {converted(row, Kind::kInt32), converted(column, Kind::kInt32), -1},
              .table = table,
              .kind = is_real ? Kind::kReal : kind_for(range),
              .axes = axes,
              .is_trained = is_real,
              .range = range});
}

int Graph::tangent_of_load(int load, int direction) {
  Node node = nodes_[load];
  node.value = 1 + direction;
  node.is_trained = false;
  return add(node);
}

int Graph::converted(int x, Kind kind) {
  if (x < 0 || nodes_[x].kind == kind) return x;
  if (kind == Kind::kReal) return to_real(x);
  Node node = nodes_[x];
  if (node.op == kConvert) return node.in[0];
  node.kind = kind;
  return add(node.is_constant()
                 ? node
                 : Node{.op = kConvert, .in = {x, -1, -1}, .kind = kind, .range = node.range});
}

int Graph::to_real(int x) {
  const Node& node = nodes_[x];
  if (node.kind == Kind::kReal) return x;
  if (node.is_constant())
    return real(is_float_ ? static_cast<float>(node.value) : static_cast<double>(node.value));
  return add({.op = TRUEATTN_OP_TO_REAL, .in = {converted(x, kind_for(node.range)), -1, -1}});
}

int Graph::to_bool(int x) {
  if (nodes_[x].range.is_within(kBools)) return converted(x, Kind::kInt32);
  return apply(TRUEATTN_OP_NOT_EQUAL, x, integer(0));
}

int Graph::apply(int op, int x, int y, int z) {
  if (op == TRUEATTN_OP_WHERE) return choose(to_bool(x), y, z);
  const bool is_real = is_always_real(op) || nodes_[x].kind == Kind::kReal ||
                       (y >= 0 && nodes_[y].kind == Kind::kReal);
  if (!is_real) return apply_to_integers(op, x, y, z);
  x = to_real(x);
  return apply_to_reals(op, x, converted(y, Kind::kReal));
}

int Graph::apply_to_reals(int op, int x, int y) {
  const bool is_product = op == TRUEATTN_OP_MULTIPLY || op == kChain;
  if (op == TRUEATTN_OP_TO_REAL || (is_product && nodes_[y].is_real(1))) return x;
  if (is_product && nodes_[x].is_real(1)) return y;
  if (op == TRUEATTN_OP_NEGATE && nodes_[x].is_constant()) return real(-nodes_[x].real());
  Node node{.op = op, .in = {x, y, -1}};
  if (node.is_comparison() || op == TRUEATTN_OP_TO_INTEGER) {
    node.range = node.is_comparison() ? kBools : Range{};
    node.kind = kind_for(node.range);
  }
  return add(node);
}

int Graph::identity(int op, int x, int y, int z) const {
  const Range a = nodes_[x].range;
  const Range b = y < 0 ? Range{} : nodes_[y].range;
  const auto unless_other_is = [&](i64 neutral) {
    return b == Range{neutral, neutral} ? x : a == Range{neutral, neutral} ? y : -1;
  };
  switch (op) {
    case TRUEATTN_OP_FLOOR:
    case TRUEATTN_OP_STOP_GRADIENT:
    case TRUEATTN_OP_TO_INTEGER:
      return x;
    case TRUEATTN_OP_ADD:
    case TRUEATTN_OP_XOR:
      return unless_other_is(0);
    case TRUEATTN_OP_OR:
      return x == y ? x : unless_other_is(0);
    case TRUEATTN_OP_MULTIPLY:
      return unless_other_is(1);
    case TRUEATTN_OP_AND:
      return x == y ? x : a.with(b).is_within(kBools) ? unless_other_is(1) : -1;
    case TRUEATTN_OP_NOT_EQUAL:
      return a.is_within(kBools) && b == Range{0, 0} ? x : -1;
    case TRUEATTN_OP_ABS:
      return a.low >= 0 ? x : -1;
    case TRUEATTN_OP_MINIMUM:
      return a.high <= b.low ? x : b.high <= a.low ? y : -1;
    case TRUEATTN_OP_MAXIMUM:
      return a.high <= b.low ? y : b.high <= a.low ? x : -1;
    case TRUEATTN_OP_WRAP:
      return a.is_within({b.low, b.low + nodes_[z].value}) ? x : -1;
    case TRUEATTN_OP_INDEX:
      return a.is_within({0, b.low - 1}) ? x : -1;
    default:
      return -1;
  }
}

int Graph::apply_to_integers(int op, int x, int y, int z) {
  if (const int same = identity(op, x, y, z); same >= 0) return same;
  const auto range = [&](int n) { return n < 0 ? Range{0, 0} : nodes_[n].range; };
  Node node{.op = op, .range = range_of(op, range(x), range(y), range(z))};
  if (node.range.is_point()) return integer(node.range.low);
  const Kind width = kind_for(node.range.with(range(x)).with(range(y)).with(range(z)));
  node.in = {converted(x, width), converted(y, width), converted(z, width)};
  node.kind = node.is_comparison() ? Kind::kInt32 : width;
  return add(node);
}

int Graph::choose(int condition, int x, int y) {
  const bool is_real = nodes_[x].kind == Kind::kReal || nodes_[y].kind == Kind::kReal;
  const Range range = is_real ? Range{} : nodes_[x].range.with(nodes_[y].range);
  const Kind kind = is_real ? Kind::kReal : kind_for(range);
  if (nodes_[condition].is_constant() || x == y)
    return converted(nodes_[condition].value != 0 ? x : y, kind);
  return add({.op = TRUEATTN_OP_WHERE,
              .in = {condition, converted(x, kind), converted(y, kind)},
              .kind = kind,
              .range = range});
}

}  // namespace trueattn::functions
