#include "cuda/plans/attention/layouts.h"

#include <cstdint>

namespace trueattn::cuda {

bool has_vector_strides(const Operand& operand) {
  i64 others = operand.stride[0] | operand.stride[1];
  for (const i64 stride : operand.batch_stride) others |= stride;
  return operand.stride[2] == 1 && others % piece_elements(operand.type) == 0;
}

bool reads_by_vector(const Operand& operand) {
  return !operand.present ||
         (has_vector_strides(operand) && reinterpret_cast<uintptr_t>(operand.data) % 16 == 0);
}

bool writes_by_vector(const Operand& operand, int columns) {
  return !operand.present ||
         (reads_by_vector(operand) && columns % piece_elements(operand.type) == 0);
}

}  // namespace trueattn::cuda
