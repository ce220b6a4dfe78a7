// Writes the dropout words, a thread for each token.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "formulas/attention/dropout.h"

namespace trueattn::cuda {

template <class Settings>
TRUEATTN_DEVICE void dropout_words(const DropoutProblem& p) {
  const i64 of_queries = p.rows(p.queries) * p.queries.tokens;
  i64 number = i64{ptx::block_index()} * Settings::kThreads + ptx::thread_index();
  const TokenWords& side = number < of_queries ? p.queries : p.keys;
  if (number >= of_queries) number -= of_queries;
  if (number >= p.rows(side) * side.tokens) return;
  const auto token = static_cast<int>(number % side.tokens);
  DropoutWriter(p, side, number / side.tokens, token).write(token);
}

}  // namespace trueattn::cuda
