// The one matrix product of the CPU kernels.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_MATMUL_MATMUL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_MATMUL_MATMUL_INL_H_
#undef TRUEATTN_CPU_MATMUL_MATMUL_INL_H_
#else
#define TRUEATTN_CPU_MATMUL_MATMUL_INL_H_
#endif

#include "cpu/matmul/formats-inl.h"
#include "cpu/matmul/prefetch_queue.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

enum class Left { kAsStored, kTransposed };
enum class Result { kOverwrite, kAdd };

struct ProductShape {
  int rows, columns;  // Of C. Columns up to the next whole vector are read and written too.
  int depth;          // In elements.
};

// C = A B, or C += A B. B has its cells across its rows; A along them, or across if it is
// transposed. Each element sums its terms in order, whatever the shape. Meanwhile `queue` is
// fetched, if given. With `decays`, a row of C is multiplied by its own as A B is added.
template <class Format, Left kLeft = Left::kAsStored, class M = Matrix<typename Format::Real>>
void matmul(M a, M b, M c, ProductShape shape, Result result, PrefetchQueue* queue = nullptr,
            const typename Format::Real* decays = nullptr);

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
