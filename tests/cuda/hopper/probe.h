// Runs a few lines of device code that use Hopper's instructions.
#pragma once

#include <gtest/gtest.h>

#include "cuda/runtime/stream.h"
#include "support/cuda_device.h"

namespace trueattn::testing {

struct ProbeParameters {
  cuda::TensorMap from, to;
  u32* out;
  u64 value[4];
};

class HopperProbe : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!gpu_with(90)) GTEST_SKIP() << "needs an sm_90 GPU";
    device_.emplace(*gpu_with(90));
  }

  CudaDevice& device() { return *device_; }

  cuda::TensorMap encode(const cuda::TensorMapLayout& layout) {
    return cuda::Stream({device().id(), nullptr, 0, nullptr, 0}).encode_tensor_map(layout);
  }

  // `body` sees the parameters `p`, its thread `t` and `shared`.
  void run(const std::string& body, CudaDevice::Shape shape, const ProbeParameters& parameters) {
    device().run_source(R"(
      #include "cuda/kernels/ptx.cuh"
      #include "cuda/kernels/ptx/hopper/bulk.cuh"
      #include "cuda/kernels/ptx/hopper/warpgroup.cuh"
      namespace trueattn::cuda {
      struct Parameters { TensorMap from, to; u32* out; u64 value[4]; };
      template <class Settings> TRUEATTN_DEVICE void test(const Parameters& p) {
        using namespace ptx;
        constexpr DType kHalf = DType::kFloat16;
        const int t = thread_index();
        const u32 shared = shared_base();)" +
                            body + "}}",
                        shape, parameters);
  }

 private:
  std::optional<CudaDevice> device_;
};

}  // namespace trueattn::testing
