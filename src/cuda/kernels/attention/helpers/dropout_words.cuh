// Writes the dropout words, a thread for each token.
#pragma once

#include "cuda/kernels/ptx.cuh"
#include "formulas/attention/dropout.h"

namespace trueattn::cuda {

template <class Settings>
TRUEATTN_DEVICE void dropout_words(const DropoutProblem& p) {
  const i64 tokens = i64{p.q_len} + p.kv_len;
  const i64 number = i64{ptx::block_index()} * Settings::kThreads + ptx::thread_index();
  const i64 flat_head = number / tokens;
  if (flat_head >= p.batch.count() * p.heads) return;
  const DropoutWriter writer(p, flat_head / p.heads, static_cast<int>(flat_head % p.heads));
  const auto token = static_cast<int>(number % tokens);
  if (token < p.q_len) {
    writer.write_query(token);
  } else {
    writer.write_key(token - p.q_len);
  }
}

}  // namespace trueattn::cuda
