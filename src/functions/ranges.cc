#include "functions/ranges.h"

#include <algorithm>
#include <bit>

#include "formulas/functions/operations.h"

namespace trueattn::functions {
namespace {

using Wide = __int128;

// What overflows wraps around, and may then be anything.
Range between(Wide low, Wide high) {
  if (low < LLONG_MIN || high > LLONG_MAX) return {};
  return {static_cast<i64>(low), static_cast<i64>(high)};
}

// For a function that is monotonic in each operand.
template <class Function>
Range by_corners(Range x, Range y, const Function& f) {
  const auto [low, high] =
      std::minmax<Wide>({f(x.low, y.low), f(x.low, y.high), f(x.high, y.low), f(x.high, y.high)});
  return between(low, high);
}

Wide magnitude(Range x) { return greater(-Wide{x.low}, Wide{x.high}); }

Range truth(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }

Range quotient(Range x, Range y, i64 (*divide)(i64, i64)) {
  if (y.holds(0) || x.low == LLONG_MIN) return between(-magnitude(x), magnitude(x));
  return by_corners(x, y, divide);
}

Range remainder(Range x, Range y, bool is_floored) {
  if (y.low <= 0 || (x.low < 0 && !is_floored)) return between(-magnitude(y), magnitude(y));
  using operations::floor_divide;
  if (!y.is_point() || floor_divide(x.low, y.low) != floor_divide(x.high, y.low))
    return {0, y.high - 1};
  return {operations::floor_remainder(x.low, y.low), operations::floor_remainder(x.high, y.low)};
}

Range bits(int op, Range x, Range y) {
  if (x.is_point() && y.is_point()) {
    const i64 result = op == TRUEATTN_OP_AND  ? x.low & y.low
                       : op == TRUEATTN_OP_OR ? x.low | y.low
                                              : x.low ^ y.low;
    return {result, result};
  }
  if (op == TRUEATTN_OP_AND && (x.low >= 0 || y.low >= 0))
    return {0, lesser(x.low < 0 ? LLONG_MAX : x.high, y.low < 0 ? LLONG_MAX : y.high)};
  const Range both = x.with(y);
  const auto largest = static_cast<u64>(greater(both.high, ~both.low));
  const auto ones = static_cast<i64>((u64{1} << std::bit_width(largest)) - 1);
  if (both.low < 0) return {~ones, ones};
  return {op == TRUEATTN_OP_OR ? greater(x.low, y.low) : 0, ones};
}

Range index(Range x, i64 size) {
  if (x.is_within({0, size - 1})) return x;
  if (x.is_within({-size, -1})) return {x.low + size, x.high + size};
  if (x.low >= 0 && x.low >= size) return {-1, -1};
  return {x.is_within({-size, size - 1}) ? 0 : -1, size - 1};
}

}  // namespace

Range range_of(int op, Range x, Range y, Range z) {
  constexpr Range kShifts{0, 63};
  switch (op) {
    case kConvert:
      return x;
    case TRUEATTN_OP_ADD:
      return between(Wide{x.low} + y.low, Wide{x.high} + y.high);
    case TRUEATTN_OP_SUBTRACT:
      return between(Wide{x.low} - y.high, Wide{x.high} - y.low);
    case TRUEATTN_OP_MULTIPLY:
      return by_corners(x, y, [](Wide a, Wide b) { return a * b; });
    case TRUEATTN_OP_NEGATE:
      return between(-Wide{x.high}, -Wide{x.low});
    case TRUEATTN_OP_ABS:
      return between(x.holds(0) ? 0 : x.low > 0 ? x.low : -Wide{x.high}, magnitude(x));
    case TRUEATTN_OP_FLOOR_DIVIDE:
      return quotient(x, y, [](i64 a, i64 b) { return operations::floor_divide(a, b); });
    case TRUEATTN_OP_TRUNC_DIVIDE:
      return quotient(x, y, [](i64 a, i64 b) { return operations::trunc_divide(a, b); });
    case TRUEATTN_OP_FLOOR_REMAINDER:
    case TRUEATTN_OP_TRUNC_REMAINDER:
      return remainder(x, y, op == TRUEATTN_OP_FLOOR_REMAINDER);
    case TRUEATTN_OP_MINIMUM:
      return {lesser(x.low, y.low), lesser(x.high, y.high)};
    case TRUEATTN_OP_MAXIMUM:
      return {greater(x.low, y.low), greater(x.high, y.high)};
    case TRUEATTN_OP_LESS:
      return truth(x.high < y.low, x.low >= y.high);
    case TRUEATTN_OP_LESS_EQUAL:
      return truth(x.high <= y.low, x.low > y.high);
    case TRUEATTN_OP_EQUAL:
      return truth(x.is_point() && x == y, x.high < y.low || y.high < x.low);
    case TRUEATTN_OP_NOT_EQUAL:
      return truth(x.high < y.low || y.high < x.low, x.is_point() && x == y);
    case TRUEATTN_OP_AND:
    case TRUEATTN_OP_OR:
    case TRUEATTN_OP_XOR:
      return bits(op, x, y);
    case TRUEATTN_OP_SHIFT_LEFT:
      if (!y.is_within(kShifts)) return {};
      return by_corners(x, y, [](Wide a, i64 b) { return a * (Wide{1} << b); });
    case TRUEATTN_OP_SHIFT_RIGHT:
      return by_corners(x, y.is_within(kShifts) ? y : kShifts, [](i64 a, i64 b) { return a >> b; });
    case TRUEATTN_OP_WRAP:
      return x.is_within({y.low, y.low + z.low}) ? x : Range{y.low, y.low + z.low};
    case TRUEATTN_OP_INDEX:
      return index(x, y.low);
    case TRUEATTN_OP_WHERE:
      return !x.holds(0) ? y : x.is_point() ? z : y.with(z);
    default:
      return {};
  }
}

}  // namespace trueattn::functions
