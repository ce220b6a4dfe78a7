// What the parts of the stand-in for libcuda share. It is as strict as the driver, or stricter.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "formulas/scalar.h"

namespace trueattn::emulator {

// The values of cuda.h.
enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kLaunchFailed = 719,
  kCaptureUnsupported = 900
};

// Returns `result`; cuGetErrorString then gives this thread `reason`.
Result refuse(Result result, std::string reason);

struct DriverContext {
  int device;
  u64 id;
};

// Null if there is none.
DriverContext* current_context();

// Whether a graph is being captured and this thread has not relaxed its capture mode.
bool capture_forbids_allocation();

// Runs `work` at once, or adds it to the graph that the stream is capturing.
Result submit(void* stream, std::function<Result()> work);

}  // namespace trueattn::emulator
