// A GPU for tests: emulated, or real if the test program was given --on-gpu.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "control.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/driver.h"
#include "support/run.h"

namespace trueattn::testing {

// Points the runtime at the emulator. Call before anything uses CUDA.
void use_emulator();
bool emulated();

// The usable GPUs. The emulator has one of each architecture.
const std::vector<int>& gpu_ids();
std::optional<int> gpu_with(int architecture);
// Spreads seeded problems over the GPUs.
int gpu_for(uint64_t seed);

// Calls a function of the driver, and throws if it fails. The arguments' types must be exact.
template <class... Arguments>
void call_driver(const char* name, Arguments... arguments) {
  int (*function)(Arguments...) = cuda::driver().library.symbol(name);
  cuda::driver().check(function(arguments...), name);
}

// Has a stream of its own, and leaves no context current between its calls. Each upload is an
// allocation of exactly that size, whose bounds the emulator checks.
class CudaDevice : public Device {
 public:
  explicit CudaDevice(int device_id = gpu_ids().front());
  ~CudaDevice() override;
  CudaDevice(const CudaDevice&) = delete;
  CudaDevice& operator=(const CudaDevice&) = delete;

  trueattn_device id() const override { return {TRUEATTN_CUDA, id_}; }
  void* upload(const void* host, size_t bytes) override;
  void download(void* host, const void* device, size_t bytes) override;
  void release() override;
  trueattn_context context() const override {
    return {sizeof(trueattn_context), nullptr, 0, stream_, 0, 0};
  }

  int architecture() const { return cuda::device_properties(id_).architecture; }

  // Alive until `release`. On the emulator, 256 MiB or more take memory only where they are
  // touched.
  void* allocate(size_t bytes);

  template <class T>
  T* upload(const std::vector<T>& values) {
    return static_cast<T*>(upload(values.data(), values.size() * sizeof(T)));
  }

  template <class T>
  std::vector<T> download(const T* device, size_t count) {
    std::vector<T> values(count);
    download(values.data(), device, count * sizeof(T));
    return values;
  }

  // Runs `action` with this GPU's primary context current.
  virtual void with_context(const std::function<void()>& action) const;

  struct Shape {
    int blocks = 1;
    int threads = 32;
    int shared_bytes = 0;
  };

  // Compiles and runs a kernel of a test's own, and throws the report of a fault. `source` defines
  // `template <class Settings> TRUEATTN_DEVICE void test(const Parameters&)` in trueattn::cuda, and
  // may include any embedded header.
  template <class Parameters>
  void run_source(const std::string& source, Shape shape, const Parameters& parameters) {
    run_source(source, shape, &parameters, sizeof(Parameters));
  }

 private:
  void run_source(const std::string& source, Shape shape, const void* parameters, size_t bytes);

  int id_;
  void* stream_ = nullptr;
  std::vector<void*> allocations_;
};

}  // namespace trueattn::testing
