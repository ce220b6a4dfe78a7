// The part of the CUDA driver's API that is used, declared here so that building needs no toolkit.
#pragma once

#include <cstddef>

#include "cuda/runtime/shared_library.h"
#include "formulas/scalar.h"

namespace trueattn::cuda {

// The values of cuda.h.
namespace cu {
enum Result { kSuccess = 0, kOutOfMemory = 2, kNoDevice = 100 };
enum DeviceAttribute {
  kMultiprocessors = 16,
  kL2Bytes = 38,
  kCapabilityMajor = 75,
  kCapabilityMinor = 76,
  kSharedPerMultiprocessor = 81,
  kSharedPerBlockOptIn = 97
};
enum FunctionAttribute { kStaticSharedBytes = 1, kMaxDynamicSharedBytes = 8 };
enum CaptureMode { kRelaxedCapture = 2 };
enum TensorMapType {
  kUInt8 = 0,
  kUInt32 = 2,
  kInt32 = 3,
  kUInt64 = 4,
  kInt64 = 5,
  kFloat16 = 6,
  kFloat32 = 7,
  kFloat64 = 8,
  kBFloat16 = 9
};
}  // namespace cu

// Every function returns a CUresult. Contexts, modules, functions and streams are void*.
struct Driver {
  // Throws unless `result` is success.
  void check(int result, const char* action) const {
    if (result != cu::kSuccess) fail_with(result, action);
  }
  [[noreturn]] void fail_with(int result, const std::string& action) const;
  std::string error_text(int result) const;

  SharedLibrary library;
  int version;  // 12080 for CUDA 12.8.

  int (*error_name)(int, const char**) = library.symbol("cuGetErrorName");
  int (*error_string)(int, const char**) = library.symbol("cuGetErrorString");
  int (*init)(unsigned) = library.symbol("cuInit");
  int (*device_count)(int*) = library.symbol("cuDeviceGetCount");
  int (*device)(int*, int) = library.symbol("cuDeviceGet");
  int (*device_name)(char*, int, int) = library.symbol("cuDeviceGetName");
  int (*device_attribute)(int*, int, int) = library.symbol("cuDeviceGetAttribute");
  int (*retain_primary_context)(void**, int) = library.symbol("cuDevicePrimaryCtxRetain");
  int (*current_context)(void**) = library.symbol("cuCtxGetCurrent");
  int (*current_device)(int*) = library.symbol("cuCtxGetDevice");
  int (*context_id)(void*, u64*) = library.symbol("cuCtxGetId");
  int (*push_context)(void*) = library.symbol("cuCtxPushCurrent_v2");
  int (*pop_context)(void**) = library.symbol("cuCtxPopCurrent_v2");
  int (*exchange_capture_mode)(int*) = library.symbol("cuThreadExchangeStreamCaptureMode");
  int (*load_module)(void**, const void*) = library.symbol("cuModuleLoadData");
  int (*module_function)(void**, void*, const char*) = library.symbol("cuModuleGetFunction");
  int (*function_attribute)(int*, int, void*) = library.symbol("cuFuncGetAttribute");
  int (*set_function_attribute)(void*, int, int) = library.symbol("cuFuncSetAttribute");
  int (*launch)(void*, u32, u32, u32, u32, u32, u32, u32, void*, void**,
                void**) = library.symbol("cuLaunchKernel");
  int (*fill_bytes)(u64, u8, size_t, void*) = library.symbol("cuMemsetD8Async");
  int (*encode_tensor_map)(void*, int, u32, void*, const u64*, const u64*, const u32*, const u32*,
                           int, int, int, int) = library.symbol("cuTensorMapEncodeTiled");
};

// Opens and initialises the library `name`. Throws a message that says what to do.
Driver load_driver(const std::string& name);

// The process's driver, loaded on first use: TRUEATTN_CUDA_DRIVER, or else the system's.
const Driver& driver();

// "12.8" for 12080.
std::string cuda_version_text(int version);

}  // namespace trueattn::cuda
