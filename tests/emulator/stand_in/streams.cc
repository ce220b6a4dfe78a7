// The stand-in driver's streams, graphs and memory.
#include <atomic>
#include <cstring>
#include <memory>

#include "control.h"
#include "cuda/runtime/driver.h"
#include "device_memory.h"
#include "stand_in/driver.h"

namespace trueattn::emulator {
namespace {

using Graph = std::vector<std::function<Result()>>;

struct DriverStream {
  DriverContext* context;
  std::unique_ptr<Graph> capture;
};

std::atomic<int> captures = 0;
thread_local int capture_mode = 0;

Result copy_if_allocated(void* to, const void* from, size_t bytes, const void* on_device) {
  if (!is_allocated(on_device, bytes)) return refuse(kInvalidValue, "a copy is out of bounds");
  std::memcpy(to, from, bytes);
  return kSuccess;
}

}  // namespace

bool capture_forbids_allocation() {
  return captures > 0 && capture_mode != cuda::cu::kRelaxedCapture;
}

Result submit(void* stream, std::function<Result()> work) {
  if (current_context() == nullptr) return refuse(kInvalidContext, "no context is current");
  auto* queue = static_cast<DriverStream*>(stream);
  if (queue == nullptr) {
    return captures > 0 ? refuse(kCaptureUnsupported, "the default stream is used in a capture")
                        : work();
  }
  if (queue->context != current_context()) {
    return refuse(kInvalidHandle, "the stream belongs to another context");
  }
  if (!queue->capture) return work();
  queue->capture->push_back(std::move(work));
  return kSuccess;
}

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int cuStreamCreate(void** stream, unsigned /*flags*/) {
  *stream = new DriverStream{current_context(), nullptr};
  return kSuccess;
}

int cuStreamDestroy_v2(void* stream) {
  delete static_cast<DriverStream*>(stream);
  return kSuccess;
}

int cuCtxSynchronize() {
  return captures > 0 ? refuse(kCaptureUnsupported, "a graph is being captured") : kSuccess;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kSuccess;
}

int cuStreamBeginCapture_v2(void* stream, int /*mode*/) {
  static_cast<DriverStream*>(stream)->capture = std::make_unique<Graph>();
  ++captures;
  return kSuccess;
}

int cuStreamEndCapture(void* stream, void** graph) {
  *graph = static_cast<DriverStream*>(stream)->capture.release();
  --captures;
  return kSuccess;
}

int cuGraphInstantiateWithFlags(void** executable, void* graph, u64 /*flags*/) {
  *executable = new Graph(*static_cast<Graph*>(graph));
  return kSuccess;
}

int cuGraphDestroy(void* graph) {
  delete static_cast<Graph*>(graph);
  return kSuccess;
}

int cuGraphExecDestroy(void* executable) { return cuGraphDestroy(executable); }

int cuGraphLaunch(void* executable, void* stream) {
  for (const auto& work : *static_cast<Graph*>(executable)) {
    if (const Result result = submit(stream, work); result != kSuccess) return result;
  }
  return kSuccess;
}

// Device addresses are integers in cuda.h, and are passed like pointers.

int cuMemAlloc_v2(void** address, size_t bytes) {
  if (current_context() == nullptr) return refuse(kInvalidContext, "no context is current");
  if (bytes == 0) return refuse(kInvalidValue, "an allocation is empty");
  *address = allocate(current_context()->device, bytes);
  return *address == nullptr ? refuse(kOutOfMemory, "out of memory") : kSuccess;
}

int cuMemFree_v2(void* address) {
  return deallocate(address) ? kSuccess : refuse(kInvalidValue, "no such allocation");
}

int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
  return copy_if_allocated(to, from, bytes, to);
}

int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
  return copy_if_allocated(to, from, bytes, from);
}

int cuMemsetD8Async(void* address, u8 value, size_t bytes, void* stream) {
  return submit(stream, [=] {
    if (controls().dry_run) return kSuccess;
    if (!is_allocated(address, bytes)) return refuse(kInvalidValue, "a fill is out of bounds");
    std::memset(address, value, bytes);
    return kSuccess;
  });
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace trueattn::emulator
