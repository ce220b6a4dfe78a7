// The stand-in driver's errors, devices and contexts.
#include <atomic>
#include <cstdio>

#include "control.h"
#include "cuda/runtime/driver.h"
#include "stand_in/driver.h"

namespace trueattn::emulator {
namespace {

thread_local std::string latest_reason;
thread_local std::vector<DriverContext*> context_stack;

DriverContext* new_context(int device) {
  static std::atomic<u64> made = 0;
  return new DriverContext{device, ++made};
}

}  // namespace

Result refuse(Result result, std::string reason) {
  latest_reason = std::move(reason);
  return result;
}

DriverContext* current_context() { return context_stack.empty() ? nullptr : context_stack.back(); }

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuGetErrorName(int /*result*/, const char** name) {
  *name = "emulator";
  return kSuccess;
}

int cuGetErrorString(int /*result*/, const char** text) {
  *text = latest_reason.c_str();
  return kSuccess;
}

int cuDriverGetVersion(int* version) {
  *version = controls().driver_version;
  return kSuccess;
}

int cuInit(unsigned /*flags*/) { return controls().init_result; }

int cuDeviceGetCount(int* count) {
  *count = kGpus.size();
  return kSuccess;
}

int cuDeviceGet(int* device, int ordinal) {
  if (static_cast<size_t>(ordinal) >= kGpus.size()) return refuse(kInvalidDevice, "no such GPU");
  *device = ordinal;
  return kSuccess;
}

int cuDeviceGetName(char* name, int size, int device) {
  std::snprintf(name, size, "Emulated GPU %d", device);
  return kSuccess;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  const GpuModel& gpu = kGpus.at(device);
  const std::map<int, int> values = {
      {cuda::cu::kMultiprocessors, kMultiprocessors},
      {cuda::cu::kL2Bytes, gpu.l2_mib << 20},
      {cuda::cu::kCapabilityMajor, gpu.architecture / 10},
      {cuda::cu::kCapabilityMinor, gpu.architecture % 10},
      {cuda::cu::kSharedPerMultiprocessor, gpu.shared_kib_per_multiprocessor << 10},
      {cuda::cu::kSharedPerBlockOptIn, (gpu.shared_kib_per_multiprocessor - 1) << 10}};
  if (!values.contains(attribute)) return refuse(kInvalidValue, "the attribute is not emulated");
  *value = values.at(attribute);
  return kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  static const auto kPrimary = [] {
    std::array<DriverContext*, kGpus.size()> contexts{};
    for (size_t i = 0; i < contexts.size(); ++i) contexts[i] = new_context(static_cast<int>(i));
    return contexts;
  }();
  if (capture_forbids_allocation()) return refuse(kCaptureUnsupported, "a graph is being captured");
  *context = kPrimary.at(device);
  return kSuccess;
}

int cuCtxCreate_v2(void** context, unsigned /*flags*/, int device) {
  *context = context_stack.emplace_back(new_context(device));
  return kSuccess;
}

int cuCtxDestroy_v2(void* context) {
  std::erase(context_stack, context);
  delete static_cast<DriverContext*>(context);
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  *context = current_context();
  return kSuccess;
}

int cuCtxGetDevice(int* device) {
  if (context_stack.empty()) return refuse(kInvalidContext, "no context is current");
  *device = current_context()->device;
  return kSuccess;
}

int cuCtxGetId(void* context, u64* id) {
  *id = static_cast<DriverContext*>(context)->id;
  return kSuccess;
}

int cuCtxPushCurrent_v2(void* context) {
  context_stack.push_back(static_cast<DriverContext*>(context));
  return kSuccess;
}

int cuCtxPopCurrent_v2(void** context) {
  if (context_stack.empty()) return refuse(kInvalidContext, "no context is current");
  *context = context_stack.back();
  context_stack.pop_back();
  return kSuccess;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace trueattn::emulator
