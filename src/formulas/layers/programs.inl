// The row shape and all its programs.

#include "formulas/layers/row_driver.inl"
// Each of these uses those before it.
#include "formulas/layers/activation.inl"
#include "formulas/layers/softmax.inl"

#include "formulas/layers/cross_entropy.inl"
#include "formulas/layers/norm.inl"

template <Program Which, class At>
TRUEATTN_INLINE auto make_program(const RowProblem& p) {
  if constexpr (Which == Program::kActivationForward) return ActivationMap<At, false>(p);
  if constexpr (Which == Program::kActivationBackward) return ActivationMap<At, true>(p);
  if constexpr (Which == Program::kSoftmaxForward) return SoftmaxForward<At>(p);
  if constexpr (Which == Program::kSoftmaxBackward) return SoftmaxBackward<At>(p);
  if constexpr (Which == Program::kCrossEntropyForward) return CrossEntropyForward<At>(p);
  if constexpr (Which == Program::kCrossEntropyTotal) return CrossEntropyTotal<At>(p);
  if constexpr (Which == Program::kCrossEntropyBackward) return CrossEntropyBackward<At>(p);
  if constexpr (Which == Program::kNormForward) return NormForward<At>(p);
  if constexpr (Which == Program::kNormBackward) return NormBackward<At>(p);
  if constexpr (Which == Program::kNormParameters) return NormParameters<At>(p);
}
