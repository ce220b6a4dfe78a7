// The rule that only a thread's proxy fence orders its accesses to shared memory before those of
// MMAs and TMA.
#pragma once

#include "formulas/scalar.h"

namespace trueattn::emulator {

// Starts to follow the block's accesses. Faults unless the device is sm_90.
void enter_hopper_instruction();

// Faults if a thread has written these bytes of shared memory and not fenced since.
void check_fenced(const char* instruction, u32 address, u32 bytes);

// Before a bulk copy overwrites these bytes: faults also if a thread has read them and not fenced.
void check_overwritable(u32 address, u32 bytes);

}  // namespace trueattn::emulator
