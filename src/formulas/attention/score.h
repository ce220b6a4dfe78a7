// What kernels and their plans need to know about the score policy, which is in score.inl.
#pragma once

#include "formulas/attention/visibility.h"

namespace trueattn {

// Which optional terms a call's logits have: the soft cap, and the inputs of the score policy.
// Kernels know it when they are compiled, so an absent term costs nothing.
struct ScoreTerms {
  static constexpr int kSoftcap = 1;
  // A function that is compiled in, and that it has a derivative other than 1.
  static constexpr int kFunction = 1 << 29, kFunctionSlope = 1 << 30;
  TRUEATTN_INLINE static constexpr int bit(Input input) { return 2 << static_cast<int>(input); }
  static_assert(static_cast<int>(Input::kCount) <= 28);

  int bits;

  TRUEATTN_INLINE constexpr bool has(Input input) const { return (bits & bit(input)) != 0; }
  TRUEATTN_INLINE constexpr bool has_softcap() const { return (bits & kSoftcap) != 0; }

  // Whether the logit is just scale * dot.
  TRUEATTN_INLINE constexpr bool are_none() const { return bits == 0; }

  // These two name the terms that need nothing, so a new term gets what it may need.

  // Whether a logit depends on where it stands, other than through the bias.
  TRUEATTN_INLINE constexpr bool need_place() const {
    return (bits & ~(kSoftcap | bit(Input::bias))) != 0;
  }
  // Whether Logit::slope may differ from 1.
  TRUEATTN_INLINE constexpr bool have_slope() const {
    return (bits & ~(bit(Input::bias) | bit(Input::alibi_slopes) | kFunction)) != 0;
  }
};

// Where a row of scores stands in the call, whose operands these indices address. A shard or a step
// of a ring is a call of its own: there only a position less a key is what it is in the whole
// problem.
struct QueryPlace {
  Entry batch;
  int head;
  int query;
  i64 position;
};

#ifndef __CUDACC__
inline ScoreTerms score_terms(const Problem& p) {
  ScoreTerms terms{p.softcap != 0 ? ScoreTerms::kSoftcap : 0};
  for_each_input(
      [&](const InputSpec& spec, const Operand& operand) {
        const bool is_term = spec.role == Role::kScore || spec.role == Role::kDistance;
        if (is_term && operand.present) terms.bits |= ScoreTerms::bit(spec.input);
      },
      p);
  const FunctionList::Compiled& compiled = p.functions.compiled;
  if (compiled.source != nullptr) terms.bits |= ScoreTerms::kFunction;
  if (compiled.has_slope) terms.bits |= ScoreTerms::kFunctionSlope;
  return terms;
}

// What multiplies the dot product first: the argument of tanh, if there is a soft cap.
inline double inner_scale(const Problem& p) {
  return p.softcap != 0 ? p.scale / p.softcap : p.scale;
}
#endif

}  // namespace trueattn
