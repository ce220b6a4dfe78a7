// Runs a few lines of device code.
#pragma once

#include "support/cuda_device.h"

namespace trueattn::testing {

struct Buffers {
  const u32* in;
  u32* out;
};

// Runs `body`, which sees `in`, `out`, `t` (its thread) and `shared`. Returns `out`.
inline std::vector<u32> run_body(const std::string& body, const std::vector<u32>& in,
                                 size_t outputs, CudaDevice::Shape shape,
                                 int device_id = gpu_ids().front()) {
  CudaDevice device(device_id);
  const Buffers buffers{device.upload(in), device.upload(std::vector<u32>(outputs))};
  device.run_source(R"(#include "cuda/kernels/ptx.cuh"
    namespace trueattn::cuda {
    struct Buffers { const u32* in; u32* out; };
    template <class Settings> TRUEATTN_DEVICE void test(const Buffers& buffers) {
      using namespace ptx;
      const u32* in = buffers.in;
      u32* out = buffers.out;
      const int t = thread_index();
      const u32 shared = shared_base();)" +
                        body + "}}",
                    shape, buffers);
  return device.download(buffers.out, outputs);
}

}  // namespace trueattn::testing
