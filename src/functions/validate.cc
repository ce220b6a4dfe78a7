#include "functions/validate.h"

#include <climits>
#include <vector>

#include "base/error.h"

namespace trueattn::functions {
namespace {

enum class Sort { kInteger, kReal, kIndex, kResult };

struct Checked {
  Sort sort;
  bool reads_score = false;
  i64 elements = 1;  // Of an INDEX: those of its axis and of the axes before it.
};

class Checker {
 public:
  Checker(i64 constants, const std::array<i64, 3>& table_lengths)
      : constants_(constants), table_lengths_(table_lengths) {}

  void add(const trueattn_expression& expression) {
    expression_ = &expression;
    next_operand_ = 0;
    reads_score_ = expression.operation == TRUEATTN_OP_SCORE;
    Checked checked = check(expression.operation);
    while (next_operand_ < 3) number(0, 0);
    checked.reads_score = reads_score_;
    earlier_.push_back(checked);
  }

  bool has_result() const { return returns_[0] || returns_[1]; }

 private:
  template <class... Parts>
  [[noreturn]] void fail_here(const Parts&... parts) const {
    fail_value("expression ", earlier_.size(), " has operation ", expression_->operation, parts...);
  }

  template <class... Parts>
  [[noreturn]] void fail_operand(const Parts&... expected) const {
    fail_here(" and ", expression_->operands[next_operand_ - 1], " for operand ", next_operand_ - 1,
              "; expected ", expected...);
  }

  // Each of these reads the next operand.

  i64 number(i64 least, i64 most) {
    const i64 x = expression_->operands[next_operand_++];
    if (x < least || x > most) fail_operand(least, least == most ? "" : concat(" to ", most));
    return x;
  }

  const Checked& earlier() {
    const i64 place = expression_->operands[next_operand_++];
    if (place < 0 || place >= std::ssize(earlier_)) fail_operand("an earlier expression");
    reads_score_ |= earlier_[place].reads_score;
    return earlier_[place];
  }

  Sort value() {
    const Sort sort = earlier().sort;
    if (sort != Sort::kInteger && sort != Sort::kReal) fail_operand("an integer or a real");
    return sort;
  }

  Sort integer() {
    if (earlier().sort != Sort::kInteger) fail_operand("an integer");
    return Sort::kInteger;
  }

  Sort two_values() {
    const Sort first = value();
    return value() == Sort::kReal ? Sort::kReal : first;
  }

  i64 indexed_elements() {
    if (expression_->operands[next_operand_] == -1) return -number(-1, -1);
    const Checked& index = earlier();
    if (index.sort != Sort::kIndex) fail_operand("an INDEX, or -1");
    return index.elements;
  }

  Checked check(i64 op) {
    const auto is_among = [op](i64 first, i64 last) { return first <= op && op <= last; };
    if (op == TRUEATTN_OP_SCORE) return {Sort::kReal};
    if (is_among(TRUEATTN_OP_BATCH, TRUEATTN_OP_KEY)) return {Sort::kInteger};
    if (is_among(TRUEATTN_OP_ADD, TRUEATTN_OP_NOT_EQUAL)) {
      const Sort sort = two_values();
      return {op >= TRUEATTN_OP_LESS     ? Sort::kInteger
              : op == TRUEATTN_OP_DIVIDE ? Sort::kReal
                                         : sort};
    }
    if (is_among(TRUEATTN_OP_AND, TRUEATTN_OP_SHIFT_RIGHT)) {
      integer();
      return {integer()};
    }
    if (is_among(TRUEATTN_OP_NEGATE, TRUEATTN_OP_STOP_GRADIENT)) return {value()};
    if (is_among(TRUEATTN_OP_TO_REAL, TRUEATTN_OP_TO_INTEGER)) {
      value();
      return {op == TRUEATTN_OP_TO_INTEGER ? Sort::kInteger : Sort::kReal};
    }
    if (is_among(TRUEATTN_OP_LOAD_REAL, TRUEATTN_OP_LOAD_BOOL)) return check_load(op);
    if (is_among(TRUEATTN_OP_RETURN_SCORE, TRUEATTN_OP_RETURN_MASK)) return check_result(op);
    switch (op) {
      case TRUEATTN_OP_INTEGER:
        number(LLONG_MIN, LLONG_MAX);
        return {Sort::kInteger};
      case TRUEATTN_OP_REAL:
        if (constants_ == 0) fail_here(", and constants is empty; expected its value there");
        number(0, constants_ - 1);
        return {Sort::kReal};
      case TRUEATTN_OP_WRAP:
        integer();
        number(1, 32);
        number(0, 1);
        return {Sort::kInteger};
      case TRUEATTN_OP_WHERE:
        integer();
        return {two_values()};
      case TRUEATTN_OP_INDEX:
        return check_index();
      default:
        fail_here("; expected one of trueattn/functions.h");
    }
  }

  Checked check_index() {
    integer();
    const i64 size = number(0, INT_MAX);
    const i64 elements = size * indexed_elements();
    if (elements > INT_MAX) fail_here(" and a table of ", elements, "; expected fewer than 2^31");
    return {Sort::kIndex, false, elements};
  }

  Checked check_load(i64 op) {
    const i64 elements = indexed_elements();
    const i64 length = table_lengths_[op - TRUEATTN_OP_LOAD_REAL];
    if (elements > length)
      fail_here(" and a table of ", elements, "; expected at most the ", length, " that are given");
    number(0, length - elements);
    return {op == TRUEATTN_OP_LOAD_REAL ? Sort::kReal : Sort::kInteger};
  }

  Checked check_result(i64 op) {
    const bool is_mask = op == TRUEATTN_OP_RETURN_MASK;
    is_mask ? integer() : value();
    if (is_mask && reads_score_) fail_operand("a mask that does not depend on the score");
    if (returns_[is_mask]) fail_here(" again; expected each result once");
    returns_[is_mask] = true;
    return {Sort::kResult};
  }

  i64 constants_;
  std::array<i64, 3> table_lengths_;
  std::vector<Checked> earlier_;
  std::array<bool, 2> returns_{};
  const trueattn_expression* expression_ = nullptr;
  int next_operand_ = 0;
  bool reads_score_ = false;
};

template <class List>
void check_count(const char* name, const List& list) {
  if (list.count < 0 || list.count > TRUEATTN_MAX_EXPRESSIONS) {
    fail_value("the functions have ", list.count, " ", name, "; expected at most ",
               int{TRUEATTN_MAX_EXPRESSIONS});
  }
  if (list.count > 0 && list.items == nullptr)
    fail_value(name, ".items is NULL; expected ", list.count, " of them");
}

}  // namespace

FunctionList validate(const trueattn_expressions& expressions, const trueattn_constants& constants,
                      const std::array<i64, 3>& table_lengths) {
  check_count("expressions", expressions);
  check_count("constants", constants);
  Checker checker(constants.count, table_lengths);
  for (i64 place = 0; place < expressions.count; ++place) checker.add(expressions.items[place]);
  if (expressions.count > 0 && !checker.has_result())
    fail_value("the expressions return nothing; expected RETURN_SCORE or RETURN_MASK");
  return {expressions.items,
          constants.items,
          static_cast<int>(expressions.count),
          {table_lengths[0], table_lengths[1], table_lengths[2]},
          {}};
}

}  // namespace trueattn::functions
