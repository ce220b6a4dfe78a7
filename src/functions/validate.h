// Checks a list of expressions.
#pragma once

#include <array>

#include "formulas/attention/problem.h"
#include "trueattn/functions.h"

namespace trueattn::functions {

// `table_lengths` are those of the real, the integer and the bool tables.
FunctionList validate(const trueattn_expressions& expressions, const trueattn_constants& constants,
                      const std::array<i64, 3>& table_lengths);

}  // namespace trueattn::functions
