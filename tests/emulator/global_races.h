// Races in global memory: an access must be ordered after the launch's latest write to its bytes,
// by barriers within a block and by release and acquire between blocks. Reads leave no trace.
#pragma once

namespace trueattn::emulator {

// A launch's writes are visible to all later ones.
void forget_global_writes();

// The running thread has read an atomic variable with acquire order.
void acquire_global(const int* address);

}  // namespace trueattn::emulator
