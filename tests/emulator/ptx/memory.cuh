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
T load_global(const void* address) {
  emulator::check_global(address, sizeof(T), sizeof(T));
  T value;
  __builtin_memcpy(&value, address, sizeof(T));
  return value;
}

template <class T>
T load_read_only(const void* address) {
  return load_global<T>(address);
}

template <class T>
T load_from_l2(const void* address) {
  return load_global<T>(address);
}

template <class T>
void store_global(void* address, T value) {
  emulator::check_global(address, sizeof(T), sizeof(T));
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

using emulator::load_acquire;

inline void store_release(int* address, int value) {
  store_global(address, value);
  emulator::published();
}

inline int fetch_add(int* address, int value) {
  const u32 old = load_global<u32>(address);
  store_release(address, static_cast<int>(old + static_cast<u32>(value)));
  return static_cast<int>(old);
}

inline void add_release(int* address, int value) { fetch_add(address, value); }

inline void fence_device() {}

inline void add_to_global(float* address, float value) {
  using emulator::flush_subnormal;
  *address = flush_subnormal(flush_subnormal(load_global<float>(address)) + flush_subnormal(value));
}

inline void add_to_global(double* address, double value) {
  *address = load_global<double>(address) + value;
}

inline void add_to_global(float* address, Packed<float, 4> values) {
  emulator::check_global(address, sizeof(values), sizeof(values));
  for (int i = 0; i < 4; ++i) add_to_global(address + i, values[i]);
}

}  // namespace trueattn::cuda::ptx
