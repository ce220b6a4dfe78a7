// The rule that products and the copy engine see a thread's writes only after its proxy fence.
#pragma once

#include "common/scalar.h"

namespace trueattn::emulator {

// Starts to follow the block's writes. Faults unless the device is sm_90.
void enter_hopper_instruction();

// Faults if a thread has written these bytes of shared memory and not fenced since.
void check_fenced(const char* instruction, u32 address, u32 bytes);

}  // namespace trueattn::emulator
