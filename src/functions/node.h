// An expression as the back ends take it: typed, and with what it depends on.
#pragma once

#include <array>
#include <climits>
#include <vector>

#include "formulas/functions/indices.h"
#include "formulas/functions/ranges.h"
#include "trueattn/functions.h"

namespace trueattn::functions {

// Beside the public operations. WRAP and INDEX take their numbers as nodes here.
enum : int {
  kDistance = 100,  // KEY less QUERY, where positions are consecutive.
  kHoisted,         // An element of the hoisted array `value`.
  kGradient,        // Its gradient.
  kConvert,         // From one kind of integer to the other.
  kChain,           // See operations::chain.
};

enum class Kind : u8 { kInt32, kInt64, kReal };

constexpr Axes join(Axes a, Axes b) {
  const Axes both = a | b;
  if ((both & kScore) != 0) return kEverything;
  return (both & kDiagonal) != 0 && (both & kPair) != 0 ? (both | kPair) & ~kDiagonal : both;
}

constexpr bool is_by_pair(Axes axes) { return (axes & kPair) == kPair; }

constexpr int bytes_of(Kind kind, DType real) {
  return kind == Kind::kReal ? size_of(real) : kind == Kind::kInt32 ? 4 : 8;
}

constexpr Range kNoIntegers{LLONG_MAX, LLONG_MIN}, kBools{0, 1}, kInt32s{INT_MIN, INT_MAX};

constexpr int kTableKinds = 3;

// A load's operands are a row and a column of this. Out of range it gives NaN, or 0.
struct Table {
  i64 start = 0;
  int rows = 0, columns = 0;

  bool operator==(const Table&) const = default;
  i64 size() const { return i64{rows} * columns; }
};

struct Node {
  int op = 0;
  std::array<int, 3> in{-1, -1, -1};
  // A constant's; a real's is the bits of a double. A load of a direction's tangent has 1 more than
  // that direction.
  i64 value = 0;
  Table table{};
  Kind kind = Kind::kReal;
  Axes axes = 0;
  bool is_trained = false;  // It has a derivative by the real tables.
  Range range{};            // An integer's, at every pair that the other options leave visible.

  bool is_constant() const { return op == TRUEATTN_OP_INTEGER || op == TRUEATTN_OP_REAL; }
  bool is_load() const { return op >= TRUEATTN_OP_LOAD_REAL && op <= TRUEATTN_OP_LOAD_BOOL; }
  // A load's: the real, integer or bool tables, and after them each direction's tangent.
  int table_number() const {
    return value == 0 ? op - TRUEATTN_OP_LOAD_REAL : kTableKinds - 1 + static_cast<int>(value);
  }
  bool is_comparison() const { return op >= TRUEATTN_OP_LESS && op <= TRUEATTN_OP_NOT_EQUAL; }
  bool is_real(double x) const { return op == TRUEATTN_OP_REAL && real() == x; }
  double real() const { return bits_as<double>(value); }
};

// Nodes in an order in which they can be computed.
using Program = std::vector<Node>;

}  // namespace trueattn::functions
