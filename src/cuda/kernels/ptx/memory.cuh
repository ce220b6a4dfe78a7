// Loads, stores, asynchronous copies and atomics. Shared memory is named by 32-bit address.
//
// A value is any plain type of 1, 2, 4, 8 or 16 bytes, at an address aligned to its size.
#pragma once

#include "cuda/kernels/device.cuh"

namespace trueattn::cuda::ptx {

// The start of the block's shared memory, aligned to 1024 bytes.
TRUEATTN_DEVICE u32 shared_base() {
  extern __shared__ __align__(1024) char dynamic_shared[];
  return static_cast<u32>(__cvta_generic_to_shared(dynamic_shared));
}

// Instruction names must be string literals, so the dispatch on size is a macro.
#define TRUEATTN_LOAD(instruction, address)                                    \
  if constexpr (sizeof(T) == 1) {                                              \
    u32 x;                                                                     \
    asm volatile(instruction ".u8 %0, [%1];" : "=r"(x) : address : "memory");  \
    return bits_as<T>(static_cast<u8>(x));                                     \
  } else if constexpr (sizeof(T) == 2) {                                       \
    u16 x;                                                                     \
    asm volatile(instruction ".b16 %0, [%1];" : "=h"(x) : address : "memory"); \
    return bits_as<T>(x);                                                      \
  } else if constexpr (sizeof(T) == 4) {                                       \
    u32 x;                                                                     \
    asm volatile(instruction ".b32 %0, [%1];" : "=r"(x) : address : "memory"); \
    return bits_as<T>(x);                                                      \
  } else if constexpr (sizeof(T) == 8) {                                       \
    Packed<u32, 2> x;                                                          \
    asm volatile(instruction ".v2.b32 {%0, %1}, [%2];"                         \
                 : "=r"(x[0]), "=r"(x[1])                                      \
                 : address                                                     \
                 : "memory");                                                  \
    return bits_as<T>(x);                                                      \
  } else {                                                                     \
    Packed<u32, 4> x;                                                          \
    asm volatile(instruction ".v4.b32 {%0, %1, %2, %3}, [%4];"                 \
                 : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])              \
                 : address                                                     \
                 : "memory");                                                  \
    return bits_as<T>(x);                                                      \
  }

#define TRUEATTN_STORE(instruction, address)                                                      \
  if constexpr (sizeof(T) == 1) {                                                                 \
    asm volatile(instruction ".u8 [%0], %1;" ::address, "r"(u32{bits_as<u8>(value)}) : "memory"); \
  } else if constexpr (sizeof(T) == 2) {                                                          \
    asm volatile(instruction ".b16 [%0], %1;" ::address, "h"(bits_as<u16>(value)) : "memory");    \
  } else if constexpr (sizeof(T) == 4) {                                                          \
    asm volatile(instruction ".b32 [%0], %1;" ::address, "r"(bits_as<u32>(value)) : "memory");    \
  } else if constexpr (sizeof(T) == 8) {                                                          \
    const auto x = bits_as<Packed<u32, 2>>(value);                                                \
    asm volatile(instruction ".v2.b32 [%0], {%1, %2};" ::address, "r"(x[0]), "r"(x[1])            \
                 : "memory");                                                                     \
  } else {                                                                                        \
    const auto x = bits_as<Packed<u32, 4>>(value);                                                \
    asm volatile(instruction ".v4.b32 [%0], {%1, %2, %3, %4};" ::address, "r"(x[0]), "r"(x[1]),   \
                 "r"(x[2]), "r"(x[3])                                                             \
                 : "memory");                                                                     \
  }

template <class T>
TRUEATTN_DEVICE T load_shared(u32 address) {
  TRUEATTN_LOAD("ld.shared", "r"(address))
}

template <class T>
TRUEATTN_DEVICE void store_shared(u32 address, T value) {
  TRUEATTN_STORE("st.shared", "r"(address))
}

template <class T>
TRUEATTN_DEVICE T load_global(const void* address) {
  TRUEATTN_LOAD("ld.global", "l"(address))
}

// For memory that nothing writes during this launch.
template <class T>
TRUEATTN_DEVICE T load_read_only(const void* address) {
  TRUEATTN_LOAD("ld.global.nc", "l"(address))
}

// The same for a number. The compiler may merge equal loads and move them.
template <class T>
TRUEATTN_DEVICE T load_constant(const T* address) {
  return __ldg(address);
}

// Passes L1 by: for what another block of this launch wrote.
template <class T>
TRUEATTN_DEVICE T load_from_l2(const void* address) {
  TRUEATTN_LOAD("ld.global.cg", "l"(address))
}

template <class T>
TRUEATTN_DEVICE void store_global(void* address, T value) {
  TRUEATTN_STORE("st.global", "l"(address))
}

#undef TRUEATTN_LOAD
#undef TRUEATTN_STORE

// Starts to copy the first `source_bytes` of Bytes (4, 8 or 16) and to zero the rest. Both
// addresses are aligned to Bytes, even if nothing is read.
template <int Bytes>
TRUEATTN_DEVICE void copy_async(u32 to, const void* from, int source_bytes = Bytes) {
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(source_bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(Bytes),
                 "r"(source_bytes)
                 : "memory");
  }
}

// Makes a group, perhaps empty, of this thread's copies since the last one.
TRUEATTN_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest Pending. Other threads need a barrier too.
template <int Pending>
TRUEATTN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// The rest act on global memory, for all blocks on the GPU.

TRUEATTN_DEVICE int load_acquire(const int* address) {
  int value;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// Also publishes what other threads wrote before a barrier that this thread has passed.
TRUEATTN_DEVICE void store_release(int* address, int value) {
  asm volatile("st.release.gpu.global.b32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Returns the old value, and orders nothing else.
TRUEATTN_DEVICE int fetch_add(int* address, int value) {
  int old;
  asm volatile("atom.relaxed.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(old)
               : "l"(address), "r"(value)
               : "memory");
  return old;
}

// These three order nothing else either.
TRUEATTN_DEVICE void add_to(i64* address, i64 value) {
  asm volatile("red.relaxed.gpu.global.add.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

TRUEATTN_DEVICE void raise_to(int* address, int value) {
  asm volatile("red.relaxed.gpu.global.max.s32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

// Stores `value` if the old value, which it returns, is `expected`.
TRUEATTN_DEVICE int compare_and_swap(int* address, int expected, int value) {
  int old;
  asm volatile("atom.relaxed.gpu.global.cas.b32 %0, [%1], %2, %3;"
               : "=r"(old)
               : "l"(address), "r"(expected), "r"(value)
               : "memory");
  return old;
}

}  // namespace trueattn::cuda::ptx
