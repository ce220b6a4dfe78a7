#include "functions/lowering.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "functions/linear_form.h"
#include "functions/ranges.h"

namespace trueattn::functions {
namespace {

constexpr Range kIndices{-kFarthestIndex, kFarthestIndex};

Axes axes_of(const Operand& x) { return differs_by_entry(x) ? kEntry : 0; }

struct Value {
  int node = -1;
  // Bools: where an index on the way here was out of range, and the same less what already shows
  // as a NaN.
  int fault = -1, hidden_fault = -1;
  bool is_bool = false;  // By its form, so that no bound decides where a fault counts.
  LinearForm form{};
  // Of an INDEX, whose `node` is the column.
  int row = -1;
  Table table{};
  bool reads_score = false;  // By its form too.
};

class Lowerer {
 public:
  Lowerer(const Problem& p, const Bounds& bounds, const Lowering& how)
      : p_(p), bounds_(bounds), how_(how), g_(sum_type(p.q.type)), no_(g_.integer(0)) {
    // The tokens of a packed call are counted within their sequences.
    const Axes of_tokens = (p.packed ? kEntry : 0) | axes_of(p.key_origin);
    const Axes of_positions = of_tokens | axes_of(p.q_offsets) | axes_of(p.q_positions);
    query_ = index_leaf(TRUEATTN_OP_QUERY, of_positions | kQuery, bounds.query);
    key_ = index_leaf(TRUEATTN_OP_KEY, of_tokens | kKey, bounds.key);
    distances_ = range_of(TRUEATTN_OP_SUBTRACT, g_[key_.node].range, g_[query_.node].range, {});
    if (query_.fault == no_ && key_.fault == no_) distances_ = distances_.clamped_to(how.distances);
    if (how.has_diagonals) {
      distance_ = g_.leaf(kDistance, Kind::kInt64, of_positions | kDiagonal, distances_);
    } else {
      distance_ = g_.apply(TRUEATTN_OP_SUBTRACT, key_.node, query_.node);
      if (g_[distance_].op == TRUEATTN_OP_SUBTRACT) g_.narrow(distance_, distances_);
    }
  }

  Lowered run() && {
    Value score = plain(g_.leaf(TRUEATTN_OP_SCORE, Kind::kReal, kEverything));
    Value mask = plain(g_.integer(1));
    values_.reserve(p_.functions.count);
    for (int place = 0; place < p_.functions.count; ++place) {
      const trueattn_expression& x = p_.functions.expressions[place];
      const bool returns = x.operation >= TRUEATTN_OP_RETURN_SCORE;
      if (returns) (x.operation == TRUEATTN_OP_RETURN_MASK ? mask : score) = values_[x.operands[0]];
      values_.push_back(returns ? Value{} : lowered(x));
      values_.back().reads_score = reads_score(x);
    }
    int logit = with_nan(score.hidden_fault, g_.to_real(score.node));
    if (mask.fault != no_)
      logit = g_.apply(TRUEATTN_OP_ADD, logit, with_nan(mask.fault, g_.real(0)));
    const int is_visible = g_.to_bool(either(g_.to_bool(mask.node), mask.fault));
    return {std::move(g_), logit, is_visible, distances_};
  }

 private:
  int either(int x, int y) { return x == no_ ? y : y == no_ ? x : g_.apply(TRUEATTN_OP_OR, x, y); }
  int both(int x, int y) { return g_.apply(TRUEATTN_OP_AND, x, y); }
  int is_negative(int x) { return g_.apply(TRUEATTN_OP_LESS, x, no_); }
  int with_nan(int fault, int x) {
    return fault == no_ ? x : g_.apply(TRUEATTN_OP_WHERE, fault, g_.real(NAN), x);
  }

  bool reads_score(const trueattn_expression& x) const {
    const auto reads = [&](int i) { return values_[x.operands[i]].reads_score; };
    if (x.operation == TRUEATTN_OP_WHERE) return reads(1) || reads(2);
    if (x.operation < TRUEATTN_OP_ADD || x.operation > TRUEATTN_OP_COS)
      return x.operation == TRUEATTN_OP_SCORE;
    return reads(0) || (x.operation < TRUEATTN_OP_NEGATE && reads(1));
  }

  Value plain(int node) const { return {node, no_, no_, false, LinearForm(g_, node)}; }

  // A real turns its faults into NaN at once, and so needs no second array beside it.
  Value made(int node, int fault, int hidden_fault) {
    if (g_[node].kind != Kind::kReal) return {node, fault, fault, false, LinearForm(g_, node)};
    return {with_nan(hidden_fault, node), fault, no_};
  }

  Value index_leaf(int op, Axes axes, Range range) {
    if (range.low > range.high) range = {0, 0};
    Value value = plain(g_.leaf(op, Kind::kInt64, axes, range.clamped_to(kIndices)));
    if (range.is_within(kIndices)) return value;
    const int whole = g_.leaf(op, Kind::kInt64, axes, range, 1);
    value.fault = value.hidden_fault =
        either(g_.apply(TRUEATTN_OP_LESS, whole, g_.integer(kIndices.low)),
               g_.apply(TRUEATTN_OP_LESS, g_.integer(kIndices.high), whole));
    return value;
  }

  Value lowered(const trueattn_expression& x) {
    const auto op = static_cast<int>(x.operation);
    const auto [a, b, c] = x.operands;
    switch (op) {
      case TRUEATTN_OP_SCORE:
        return plain(g_.leaf(op, Kind::kReal, kEverything));
      case TRUEATTN_OP_BATCH:
        return index_leaf(op, kEntry, bounds_.batch);
      case TRUEATTN_OP_HEAD:
        return index_leaf(op, kHead | axes_of(p_.head_origin), bounds_.head);
      case TRUEATTN_OP_QUERY:
        return query_;
      case TRUEATTN_OP_KEY:
        return key_;
      case TRUEATTN_OP_INTEGER: {
        Value value = plain(g_.integer(a));
        value.is_bool = kBools.holds(a);
        return value;
      }
      case TRUEATTN_OP_REAL:
        return plain(g_.real(p_.functions.constants[a]));
      case TRUEATTN_OP_WRAP:
        return wrapped(values_[a], b, c != 0);
      case TRUEATTN_OP_WHERE:
        return chosen(values_[a], values_[b], values_[c]);
      case TRUEATTN_OP_INDEX:
        return indexed(values_[a], static_cast<int>(b), index_at(c));
      case TRUEATTN_OP_LOAD_REAL:
      case TRUEATTN_OP_LOAD_INTEGER:
      case TRUEATTN_OP_LOAD_BOOL:
        return loaded(op, index_at(a), b);
      default:
        if (op >= TRUEATTN_OP_NEGATE) return unary(op, values_[a]);
        return binary(op, values_[a], values_[b], p_.functions.expressions[b].operation);
    }
  }

  Value wrapped(const Value& x, i64 bits, bool is_signed) {
    const int low = g_.integer(is_signed ? -(i64{1} << (bits - 1)) : 0);
    const int node = g_.apply(TRUEATTN_OP_WRAP, x.node, low, g_.integer((i64{1} << bits) - 1));
    return node == x.node ? x : made(node, x.fault, x.fault);
  }

  Value chosen(const Value& condition, const Value& x, const Value& y) {
    const auto pick = [&](int a, int b) {
      return g_.apply(TRUEATTN_OP_WHERE, condition.node, a, b);
    };
    const auto faults = [&](int a, int b) {
      return either(condition.fault, a == b ? a : pick(a, b));
    };
    const int fault = faults(x.fault, y.fault);
    Value value = made(pick(x.node, y.node), fault, faults(x.hidden_fault, y.hidden_fault));
    value.is_bool = x.is_bool && y.is_bool;
    return value;
  }

  Value index_at(i64 place) const {
    return place >= 0 ? values_[place] : Value{no_, no_, no_, false, {}, no_, {0, 1, 1}};
  }

  // Rows and columns that are out of range are negative.
  Value indexed(const Value& x, int size, const Value& outer) {
    const int columns = g_.integer(outer.table.columns);
    int row =
        g_.apply(TRUEATTN_OP_ADD, g_.apply(TRUEATTN_OP_MULTIPLY, outer.row, columns), outer.node);
    if (outer.table.rows > 1) {
      row = g_.apply(TRUEATTN_OP_WHERE, is_negative(outer.node), g_.integer(-1), row);
    }
    const int fault = either(x.fault, outer.fault);
    const int column = g_.apply(TRUEATTN_OP_INDEX, x.node, g_.integer(size));
    return {column, fault, fault, false, {}, row, {0, static_cast<int>(outer.table.size()), size}};
  }

  Value loaded(int op, const Value& index, i64 start) {
    const Table table{start, index.table.rows, index.table.columns};
    Axes axes = how_.tables_differ_by_entry ? kEntry : 0;
    Range range;
    if (op == TRUEATTN_OP_LOAD_BOOL) {
      axes = axes_of(p_.bool_tables);
      range = kBools;
    } else if (op == TRUEATTN_OP_LOAD_INTEGER) {
      axes = axes_of(p_.integer_tables);
      if (p_.integer_tables.type == DType::kInt32) range = kInt32s;
      if (bounds_.of_integers && table.size() > 0)
        range = bounds_.of_integers(table).clamped_to(range);
    }
    const int is_outside = either(is_negative(index.row), is_negative(index.node));
    Value value = made(g_.load(op, table, index.row, index.node, axes, range),
                       either(index.fault, is_outside), index.fault);
    value.is_bool = op == TRUEATTN_OP_LOAD_BOOL;
    return value;
  }

  Value unary(int op, const Value& x) {
    if (op == TRUEATTN_OP_NEGATE && g_[x.node].kind != Kind::kReal)
      return linear(x.form.times(-1), x.fault);
    // No bucket's edge depends on the score, so its log may take the faster route.
    const bool by_log2 = op == TRUEATTN_OP_LOG && x.reads_score && p_.q.type != DType::kFloat64;
    const int node = by_log2 ? g_.apply(TRUEATTN_OP_MULTIPLY, g_.apply(TRUEATTN_OP_LOG2, x.node),
                                        g_.real(std::numbers::ln2))
                             : g_.apply(op, x.node);
    return node == x.node ? x : made(node, x.fault, x.hidden_fault);
  }

  Value linear(const LinearForm& form, int fault) {
    const LinearForm by_distance = form.with_distance(g_, query_.node, key_.node, distance_);
    return {by_distance.build(g_), fault, fault, false, form};
  }

  // Literals alone, as opposed to proven constants, may change how a real rounds.
  Value binary(int op, const Value& x, const Value& y, i64 y_operation) {
    const int fault = either(x.fault, y.fault);
    const bool is_literal = y_operation == TRUEATTN_OP_INTEGER || y_operation == TRUEATTN_OP_REAL;
    const double literal = is_literal ? g_[g_.to_real(y.node)].real() : NAN;
    if (op == TRUEATTN_OP_POWER && literal == 2 && g_[y.node].kind <= g_[x.node].kind)
      return binary(TRUEATTN_OP_MULTIPLY, x, x, 0);
    const int hidden = either(x.hidden_fault, y.hidden_fault);
    if (op == TRUEATTN_OP_DIVIDE && x.reads_score && std::abs(literal) > 1e-30 &&
        std::abs(literal) < 1e30) {
      return made(g_.apply(TRUEATTN_OP_MULTIPLY, x.node, g_.real(1 / literal)), fault, hidden);
    }
    const bool is_real = g_[x.node].kind == Kind::kReal || g_[y.node].kind == Kind::kReal;
    // A power of 0, or of 1, drops a NaN.
    Value value =
        is_real || op == TRUEATTN_OP_DIVIDE
            ? made(g_.apply(op, x.node, y.node), fault, op == TRUEATTN_OP_POWER ? fault : hidden)
            : of_integers(op, x, y, fault);
    value.is_bool |= Node{op}.is_comparison();
    return value;
  }

  Value of_integers(int op, const Value& x, const Value& y, int fault) {
    if (op == TRUEATTN_OP_ADD || op == TRUEATTN_OP_SUBTRACT) {
      if (const auto sum = x.form.plus(y.form.times(op == TRUEATTN_OP_ADD ? 1 : -1)))
        return linear(*sum, fault);
    } else if (op == TRUEATTN_OP_MULTIPLY) {
      if (g_[y.node].is_constant()) return linear(x.form.times(g_[y.node].value), fault);
      if (g_[x.node].is_constant()) return linear(y.form.times(g_[x.node].value), fault);
    } else if (Node{op}.is_comparison()) {
      if (const int difference = diagonal_difference(x, y); difference >= 0)
        return made(g_.apply(op, difference, no_), fault, fault);
    } else if (op >= TRUEATTN_OP_FLOOR_DIVIDE && op <= TRUEATTN_OP_TRUNC_REMAINDER) {
      fault = either(fault, g_.apply(TRUEATTN_OP_EQUAL, y.node, no_));
    }
    const bool is_logic = op >= TRUEATTN_OP_AND && op <= TRUEATTN_OP_XOR && x.is_bool && y.is_bool;
    if (is_logic && op != TRUEATTN_OP_XOR && fault != no_)
      fault = both(fault, both(leaves_open(op, x), leaves_open(op, y)));
    Value value = made(g_.apply(op, x.node, y.node), fault, fault);
    value.is_bool = is_logic;
    return value;
  }

  // A sound operand that settles an AND or an OR guards the other, as in (j < n) & table[j].
  int leaves_open(int op, const Value& x) {
    const bool is_and = op == TRUEATTN_OP_AND;
    return either(x.fault, is_and ? x.node : g_.apply(TRUEATTN_OP_EQUAL, x.node, no_));
  }

  // x - y if that depends on the tokens only through their distance, and else -1.
  int diagonal_difference(const Value& x, const Value& y) {
    const Node &a = g_[x.node], &b = g_[y.node];
    if (!is_by_pair(join(a.axes, b.axes)) ||
        range_of(TRUEATTN_OP_SUBTRACT, a.range, b.range, {}) == Range{}) {
      return -1;
    }
    const auto difference = x.form.plus(y.form.times(-1));
    if (!difference) return -1;
    const LinearForm form = difference->with_distance(g_, query_.node, key_.node, distance_);
    return form.has_tokens_only_in(g_, distance_) ? form.build(g_) : -1;
  }

  const Problem& p_;
  const Bounds& bounds_;
  const Lowering& how_;
  Graph g_;
  int no_;
  Value query_, key_;
  Range distances_;
  int distance_ = -1;
  std::vector<Value> values_;
};

}  // namespace

Bounds bounds_without_data(const Problem& p) {
  const auto unless = [](const Operand& x, Range known) { return x.present ? Range{} : known; };
  const Range queries{0, greater(p.q_len - 1, 0)};
  const Range offsets =
      p.aligns_ends ? Range{-p.q_len, p.kv_len} : unless(p.q_offsets, {p.q_offset, p.q_offset});
  const Range positions = unless(p.q_positions, range_of(TRUEATTN_OP_ADD, queries, offsets, {}));
  return {unless(p.entry_numbers, {0, p.batch.count() - 1}),
          unless(p.head_origin, {0, p.heads - 1}), unless(p.key_origin, positions),
          unless(p.key_origin, {0, p.kv_len - 1}), nullptr};
}

Lowered lower(const Problem& p, const Bounds& bounds, const Lowering& how) {
  return Lowerer(p, bounds, how).run();
}

}  // namespace trueattn::functions
