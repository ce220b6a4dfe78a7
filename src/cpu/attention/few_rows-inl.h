// The two products of decoding. Each element sums its terms in the order that `matmul` does.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_FEW_ROWS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_FEW_ROWS_INL_H_
#undef TRUEATTN_CPU_ATTENTION_FEW_ROWS_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_FEW_ROWS_INL_H_
#endif

#include "cpu/attention/few_rows.h"
#include "cpu/matmul/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

// Both index the scores from their unit's first column.

// result = left K'
template <class Format>
void multiply_by_keys(const FewRowsTile<typename Format::Real>& tile);

// result += left V, as if the sums had begun at what it holds.
template <class Format>
void multiply_by_values(const FewRowsTile<typename Format::Real>& tile);

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
