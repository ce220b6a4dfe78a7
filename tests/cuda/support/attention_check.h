// The check that every attention problem gets on a GPU.
#pragma once

#include "support/cuda_device.h"

namespace trueattn::testing {

// Compares the results with the float64 reference, and with a second run bit for bit. The emulator
// takes its order of blocks, warps and lanes from `seed`, and reverses it for the second run.
void check_attention(const Case& problem, int device_id, uint64_t seed = 0);

// The same for random_case(seed, choices), on gpu_for(seed).
void check_random_attention(uint64_t seed, const Choices& choices = {});

}  // namespace trueattn::testing
