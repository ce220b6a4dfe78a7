/* Score and mask functions, as one list of expressions. docs/functions.md gives their meaning.
 *
 * An expression is an integer of 64 bits, which wraps around, or a real in the type of the sums.
 * Arithmetic is real if an operand is. Comparisons give 0 or 1, and a condition holds if it is not
 * 0. Below, x, y and c are the places of earlier expressions in the list, the other operands are
 * plain numbers, and unused ones are 0. */
#ifndef TRUEATTN_FUNCTIONS_H_
#define TRUEATTN_FUNCTIONS_H_

#include "base.h"

enum {
  TRUEATTN_MAX_EXPRESSIONS = 1024,

  TRUEATTN_OP_SCORE = 1,
  TRUEATTN_OP_BATCH = 2,
  TRUEATTN_OP_HEAD = 3,
  TRUEATTN_OP_QUERY = 4, /* Its position. */
  TRUEATTN_OP_KEY = 5,
  TRUEATTN_OP_INTEGER = 6, /* (value) */
  TRUEATTN_OP_REAL = 7,    /* (place among the constants) */

  /* (x, y) */
  TRUEATTN_OP_ADD = 8,
  TRUEATTN_OP_SUBTRACT = 9,
  TRUEATTN_OP_MULTIPLY = 10,
  TRUEATTN_OP_DIVIDE = 11, /* Always real. */
  TRUEATTN_OP_FLOOR_DIVIDE = 12,
  TRUEATTN_OP_FLOOR_REMAINDER = 13, /* It has y's sign. */
  TRUEATTN_OP_TRUNC_DIVIDE = 14,
  TRUEATTN_OP_TRUNC_REMAINDER = 15, /* It has x's sign. */
  TRUEATTN_OP_POWER = 16,
  TRUEATTN_OP_MINIMUM = 17,
  TRUEATTN_OP_MAXIMUM = 18,
  TRUEATTN_OP_LESS = 19,
  TRUEATTN_OP_LESS_EQUAL = 20,
  TRUEATTN_OP_EQUAL = 21,
  TRUEATTN_OP_NOT_EQUAL = 22,
  /* (x, y), both integers. */
  TRUEATTN_OP_AND = 23,
  TRUEATTN_OP_OR = 24,
  TRUEATTN_OP_XOR = 25,
  TRUEATTN_OP_SHIFT_LEFT = 26,
  TRUEATTN_OP_SHIFT_RIGHT = 27, /* It keeps the sign. */

  /* (x), and of x's kind. */
  TRUEATTN_OP_NEGATE = 28,
  TRUEATTN_OP_ABS = 29,
  TRUEATTN_OP_FLOOR = 30,
  TRUEATTN_OP_STOP_GRADIENT = 31,
  /* (x), and real. */
  TRUEATTN_OP_TO_REAL = 32,
  TRUEATTN_OP_EXP = 33,
  TRUEATTN_OP_EXP2 = 34,
  TRUEATTN_OP_EXPM1 = 35,
  TRUEATTN_OP_LOG = 36,
  TRUEATTN_OP_LOG2 = 37,
  TRUEATTN_OP_LOG1P = 38,
  TRUEATTN_OP_SQRT = 39,
  TRUEATTN_OP_RSQRT = 40,
  TRUEATTN_OP_TANH = 41,
  TRUEATTN_OP_SIGMOID = 42,
  TRUEATTN_OP_ERF = 43,
  TRUEATTN_OP_SIN = 44,
  TRUEATTN_OP_COS = 45,

  TRUEATTN_OP_TO_INTEGER = 46, /* (x), toward 0. It saturates, and NaN gives 0. */
  TRUEATTN_OP_WRAP = 47,       /* (x, bits from 1 to 32, whether signed), of an integer. */
  TRUEATTN_OP_WHERE = 48,      /* (c, x, y), with c an integer. */

  /* (x, the axis's size, the INDEX of the axis before it or -1). A negative x counts from the end.
   * Only a further INDEX and the loads take an INDEX. */
  TRUEATTN_OP_INDEX = 49,
  /* (the last axis's INDEX or -1, start): an element of the row-major table that begins there in
   * `real_tables`, `integer_tables` or `bool_tables`. A table has fewer than 2^31 elements. */
  TRUEATTN_OP_LOAD_REAL = 50,
  TRUEATTN_OP_LOAD_INTEGER = 51,
  TRUEATTN_OP_LOAD_BOOL = 52,

  /* (x), each at most once. The mask is an integer that does not depend on the score. */
  TRUEATTN_OP_RETURN_SCORE = 53,
  TRUEATTN_OP_RETURN_MASK = 54
};

typedef struct trueattn_expression {
  int64_t operation;
  int64_t operands[3];
} trueattn_expression;

/* Both are in host memory. */
typedef struct trueattn_expressions {
  const trueattn_expression* items;
  int64_t count;
} trueattn_expressions;

typedef struct trueattn_constants {
  const double* items;
  int64_t count;
} trueattn_constants;

#endif /* TRUEATTN_FUNCTIONS_H_ */
