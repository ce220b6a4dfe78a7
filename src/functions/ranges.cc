#include "functions/ranges.h"

namespace trueattn::functions {

Range range_of(int op, Range x, Range y, Range z) {
  switch (op) {
    case kConvert:
      return x;
    case TRUEATTN_OP_ADD:
      return intervals::add(x, y);
    case TRUEATTN_OP_SUBTRACT:
      return intervals::subtract(x, y);
    case TRUEATTN_OP_MULTIPLY:
      return intervals::multiply(x, y);
    case TRUEATTN_OP_FLOOR_DIVIDE:
      return intervals::floor_divide(x, y);
    case TRUEATTN_OP_TRUNC_DIVIDE:
      return intervals::trunc_divide(x, y);
    case TRUEATTN_OP_FLOOR_REMAINDER:
      return intervals::floor_remainder(x, y);
    case TRUEATTN_OP_TRUNC_REMAINDER:
      return intervals::trunc_remainder(x, y);
    case TRUEATTN_OP_MINIMUM:
      return intervals::minimum(x, y);
    case TRUEATTN_OP_MAXIMUM:
      return intervals::maximum(x, y);
    case TRUEATTN_OP_LESS:
      return intervals::less(x, y);
    case TRUEATTN_OP_LESS_EQUAL:
      return intervals::less_equal(x, y);
    case TRUEATTN_OP_EQUAL:
      return intervals::equal(x, y);
    case TRUEATTN_OP_NOT_EQUAL:
      return intervals::not_equal(x, y);
    case TRUEATTN_OP_AND:
      return intervals::bit_and(x, y);
    case TRUEATTN_OP_OR:
      return intervals::bit_or(x, y);
    case TRUEATTN_OP_XOR:
      return intervals::bit_xor(x, y);
    case TRUEATTN_OP_SHIFT_LEFT:
      return intervals::shift_left(x, y);
    case TRUEATTN_OP_SHIFT_RIGHT:
      return intervals::shift_right(x, y);
    case TRUEATTN_OP_INDEX:
      return intervals::index(x, y);
    case TRUEATTN_OP_NEGATE:
      return intervals::negate(x);
    case TRUEATTN_OP_ABS:
      return intervals::abs(x);
    case TRUEATTN_OP_WRAP:
      return intervals::wrap(x, y, z);
    case TRUEATTN_OP_WHERE:
      return intervals::where(x, y, z);
    default:
      return {};
  }
}

}  // namespace trueattn::functions
