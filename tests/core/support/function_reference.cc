#include <cmath>
#include <stdexcept>

#include "support/functions.h"

namespace trueattn::testing {
namespace {

// Doubles hold the tests' integers exactly.
struct Value {
  double x = 0;
  std::array<double, 3> slopes{};  // By its operands.
};

Value apply(int64_t operation, double x, double y, double z) {
  const auto bits = [](double a) { return static_cast<int64_t>(a); };
  switch (operation) {
    case TRUEATTN_OP_ADD:
      return {x + y, {1, 1}};
    case TRUEATTN_OP_SUBTRACT:
      return {x - y, {1, -1}};
    case TRUEATTN_OP_MULTIPLY:
      return {x * y, {y, x}};
    case TRUEATTN_OP_DIVIDE:
      return {x / y, {1 / y, -x / (y * y)}};
    case TRUEATTN_OP_FLOOR_DIVIDE:
      return {std::floor(x / y)};
    case TRUEATTN_OP_FLOOR_REMAINDER:
      return {x - y * std::floor(x / y)};
    case TRUEATTN_OP_MINIMUM:
      return {std::min(x, y)};
    case TRUEATTN_OP_ABS:
      return {std::abs(x)};
    case TRUEATTN_OP_LESS:
      return {1.0 * (x < y)};
    case TRUEATTN_OP_LESS_EQUAL:
      return {1.0 * (x <= y)};
    case TRUEATTN_OP_EQUAL:
      return {1.0 * (x == y)};
    case TRUEATTN_OP_NOT_EQUAL:
      return {1.0 * (x != y)};
    case TRUEATTN_OP_AND:
      return {1.0 * (bits(x) & bits(y))};
    case TRUEATTN_OP_OR:
      return {1.0 * (bits(x) | bits(y))};
    case TRUEATTN_OP_XOR:
      return {1.0 * (bits(x) ^ bits(y))};
    case TRUEATTN_OP_TANH:
      return {std::tanh(x), {std::pow(std::cosh(x), -2)}};
    case TRUEATTN_OP_SIGMOID:
      return {1 / (1 + std::exp(-x)), {1 / (2 + 2 * std::cosh(x))}};
    case TRUEATTN_OP_WHERE:
      return x != 0 ? Value{y, {0, 1, 0}} : Value{z, {0, 0, 1}};
    default:
      throw std::logic_error("the reference lacks operation " + std::to_string(operation));
  }
}

}  // namespace

FunctionValues evaluate_functions(const Case& problem, const Shape& b, int64_t entry, int64_t head,
                                  int64_t position, int64_t key, double score) {
  FunctionValues result{.logit = score, .by_element = {}};
  if (problem.expressions.empty()) return result;
  const auto option = [&](const char* name, int64_t absent) {
    return problem.find(name) == nullptr ? static_cast<double>(absent) : problem[name].get(b);
  };
  const std::array<double, 5> leaves = {score, option("entry_numbers", entry),
                                        option("head_origin", 0) + static_cast<double>(head),
                                        option("key_origin", 0) + static_cast<double>(position),
                                        option("key_origin", 0) + static_cast<double>(key)};
  std::vector<Value> values;
  values.reserve(problem.expressions.size());
  const auto at = [&](int64_t place) { return place < 0 ? 0 : values[place].x; };
  const auto element_of = [&](const int64_t* x) { return static_cast<int64_t>(at(x[0])) + x[1]; };
  std::vector<double> gradients(problem.expressions.size());
  for (const auto& [operation, x] : problem.expressions) {
    Value& value = values.emplace_back();
    if (operation <= TRUEATTN_OP_KEY) {
      value.x = leaves[operation - TRUEATTN_OP_SCORE];
    } else if (operation <= TRUEATTN_OP_REAL) {
      value.x = operation == TRUEATTN_OP_REAL ? problem.constants[x[0]] : static_cast<double>(x[0]);
    } else if (operation == TRUEATTN_OP_INDEX) {
      value.x = (at(x[2]) + (at(x[0]) < 0 ? 1 : 0)) * static_cast<double>(x[1]) + at(x[0]);
    } else if (operation == TRUEATTN_OP_RETURN_MASK) {
      result.is_visible = at(x[0]) != 0;
    } else if (operation == TRUEATTN_OP_RETURN_SCORE) {
      result.logit = at(x[0]);
      result.slope = 0;
      gradients[x[0]] = 1;
    } else if (operation >= TRUEATTN_OP_LOAD_REAL) {
      constexpr std::array kTables = {"real_tables", "integer_tables", "bool_tables"};
      value.x = problem[kTables[operation - TRUEATTN_OP_LOAD_REAL]].get(b + Shape{element_of(x)});
    } else {
      value = apply(operation, at(x[0]), at(x[1]), at(x[2]));
    }
  }
  for (size_t n = values.size(); n-- > 0;) {
    const auto& [operation, x] = problem.expressions[n];
    if (gradients[n] == 0) continue;
    if (operation == TRUEATTN_OP_SCORE) result.slope += gradients[n];
    if (operation == TRUEATTN_OP_LOAD_REAL) result.by_element[element_of(x)] += gradients[n];
    for (int i = 0; i < 3; ++i) {
      if (values[n].slopes[i] != 0) gradients[x[i]] += gradients[n] * values[n].slopes[i];
    }
  }
  return result;
}

}  // namespace trueattn::testing
