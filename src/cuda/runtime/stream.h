// Queues work on the caller's stream. Nothing here allocates device memory, and only the loading of
// a kernel on its first use may wait for the GPU.
#pragma once

#include <array>
#include <type_traits>

#include "base/context.h"
#include "cuda/kernels/tensor_map.h"
#include "cuda/runtime/device.h"
#include "cuda/runtime/kernel.h"

namespace trueattn::cuda {

// In blocks: x below 2^31, y and z below 2^16. A grid with no blocks launches nothing.
struct Grid {
  i64 x = 1, y = 1, z = 1;
};

// A tensor and the box that one TMA copy moves. Axis 0 is the contiguous one.
struct TensorMapLayout {
  static constexpr int kMaxRank = 5;

  const void* data;
  DType type;
  int rank;
  std::array<i64, kMaxRank> size;
  std::array<i64, kMaxRank> stride_bytes;  // That of axis 0 is ignored.
  std::array<int, kMaxRank> box;
  int swizzle_bytes;             // 0, 32, 64 or 128
  int l2_promotion_bytes = 128;  // 0, 64, 128 or 256
};

// Since CUDA 12.1. A driver for 12.0 takes 4096, and a larger launch then raises.
constexpr size_t kMaxParameterBytes = 32764;

class Gpu;

// Makes a context of the call's device current, and restores the caller's when destroyed. Make one
// for each call. If the call only prepares, kernels are loaded and nothing is queued.
class Stream {
 public:
  explicit Stream(const Context& context);
  ~Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;

  const DeviceProperties& device() const;

  // Compiles the variant on first use. All of a block's shared memory is dynamic.
  template <class Parameters>
  void launch(const Kernel& kernel, Grid grid, int shared_bytes,
              const Parameters& parameters) const {
    static_assert(std::is_trivially_copyable_v<Parameters>);
    static_assert(sizeof(Parameters) <= kMaxParameterBytes);
    launch_bytes(kernel, grid, shared_bytes, &parameters, sizeof(Parameters));
  }

  // Compiles a variant that another length would launch, so that no length compiles anything.
  template <class Parameters>
  void prepare(const Kernel& kernel) const {
    prepare(kernel, sizeof(Parameters));
  }

  void fill_bytes(void* data, u8 value, size_t bytes) const;

  // Needs sm_90 or later. Elements outside the tensor read as zero.
  TensorMap encode_tensor_map(const TensorMapLayout& layout) const;

 private:
  void prepare(const Kernel& kernel, size_t parameter_bytes) const;
  void launch_bytes(const Kernel& kernel, Grid grid, int shared_bytes, const void* parameters,
                    size_t parameter_bytes) const;

  Gpu& gpu_;
  void* stream_;
  bool prepare_only_;
  u64 context_id_ = 0;
  bool pushed_ = false;
};

}  // namespace trueattn::cuda
