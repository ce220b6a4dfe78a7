// The row shape and all its programs.

#include "formulas/layers/row_driver.inl"
// Each of these uses those before it.
#include "formulas/layers/activation.inl"
#include "formulas/layers/softmax.inl"

#include "formulas/layers/cross_entropy.inl"
#include "formulas/layers/norm.inl"

template <RowProgramId Which, class At>
TRUEATTN_INLINE auto make_program(const RowProblem& p) {
  if constexpr (Which == RowProgramId::kActivationForward) return ActivationMap<At, false>(p);
  if constexpr (Which == RowProgramId::kActivationBackward) return ActivationMap<At, true>(p);
  if constexpr (Which == RowProgramId::kSoftmaxForward) return SoftmaxForward<At>(p);
  if constexpr (Which == RowProgramId::kSoftmaxBackward) return SoftmaxBackward<At>(p);
  if constexpr (Which == RowProgramId::kCrossEntropyForward) return CrossEntropyForward<At>(p);
  if constexpr (Which == RowProgramId::kCrossEntropyTotal) return CrossEntropyTotal<At>(p);
  if constexpr (Which == RowProgramId::kCrossEntropyBackward) return CrossEntropyBackward<At>(p);
  if constexpr (Which == RowProgramId::kNormForward) return NormForward<At>(p);
  if constexpr (Which == RowProgramId::kNormBackward) return NormBackward<At>(p);
  if constexpr (Which == RowProgramId::kNormParameters) return NormParameters<At>(p);
}
