// The instructions that every supported architecture has.
//
// Only headers under ptx/ use inline PTX or CUDA's built-ins. The emulator replaces each of them
// with the header of the same name in tests/emulator/ptx.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/ptx/matrix.cuh"
#include "cuda/kernels/ptx/memory.cuh"
#include "cuda/kernels/ptx/threads.cuh"
