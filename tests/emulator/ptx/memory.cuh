// Stands in for cuda/kernels/ptx/memory.cuh.
#pragma once

#include "cuda/kernels/device.cuh"
#include "instructions.h"

namespace trueattn::cuda::ptx {

inline u32 shared_base() { return emulator::kSharedBase; }

template <class T>
T load_shared(u32 address) {
  T value;
  __builtin_memcpy(&value, emulator::read_shared(address, sizeof(T), sizeof(T)), sizeof(T));
  return value;
}

template <class T>
void store_shared(u32 address, T value) {
  __builtin_memcpy(emulator::write_shared(address, sizeof(T), sizeof(T)), &value, sizeof(T));
}

template <class T>
T load_global(const void* address, bool read_only = false) {
  emulator::read_global(address, sizeof(T), sizeof(T), read_only);
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
T load_read_only(const void* address) {
  return load_global<T>(address, true);
}

template <class T>
T load_constant(const T* address) {
  return load_global<T>(address, true);
}

template <class T>
T load_from_l2(const void* address) {
  return load_global<T>(address);
}

template <class T>
void store_global(void* address, T value) {
  emulator::write_global(address, sizeof(T), sizeof(T));
  __builtin_memcpy(address, &value, sizeof(T));
}

template <int Bytes>
void copy_async(u32 to, const void* from, int source_bytes = Bytes) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::copy_async(to, from, Bytes, source_bytes);
}

using emulator::commit_copies;

template <int Pending>
void wait_for_copies() {
  emulator::wait_for_copies(Pending);
}

using emulator::add_to;
using emulator::fetch_add;
using emulator::load_acquire;
using emulator::store_release;

// Threads take turns, so nothing comes between these reads and the atomic addition.
inline void raise_to(int* address, int value) {
  fetch_add(address, value > *address ? value - *address : 0);
}

inline int compare_and_swap(int* address, int expected, int value) {
  return fetch_add(address, *address == expected ? value - expected : 0);
}

}  // namespace trueattn::cuda::ptx
