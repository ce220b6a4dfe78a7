#include "cuda/runtime/stream.h"

#include <bit>

#include "base/error.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/gpu.h"

namespace trueattn::cuda {
namespace {

cu::TensorMapType tensor_map_type(DType type) {
  constexpr std::array kInOrderOfDType = {cu::kBFloat16, cu::kFloat16, cu::kFloat32,
                                          cu::kFloat64,  cu::kInt32,   cu::kInt64,
                                          cu::kUInt32,   cu::kUInt64,  cu::kUInt8};
  return kInOrderOfDType.at(static_cast<size_t>(type));
}

// The driver numbers sizes 0 for none, 1 for the smallest, 2 for twice that, and so on.
int size_code(int bytes, int smallest) {
  return static_cast<int>(std::bit_width(static_cast<u32>(bytes / smallest)));
}

}  // namespace

Stream::Stream(const Context& context)
    : gpu_(Gpu::with_id(context.device.id)),
      stream_(context.stream),
      prepare_only_(context.prepare_only) {
  const Driver& cuda = driver();
  void* current = nullptr;
  cuda.check(cuda.current_context(&current), "tell the current context");
  // The caller's own context on this GPU, primary or not, is the one that its stream belongs to.
  int device = 0;
  const bool usable =
      current != nullptr && cuda.current_device(&device) == cu::kSuccess && device == gpu_.handle();
  if (!usable) current = gpu_.primary_context();
  cuda.check(cuda.context_id(current, &context_id_), "identify the context");
  if (!usable) {
    cuda.check(cuda.push_context(current), "enter the GPU's context");
    pushed_ = true;
  }
}

Stream::~Stream() {
  void* popped = nullptr;
  if (pushed_) driver().pop_context(&popped);
}

const DeviceProperties& Stream::device() const { return gpu_.properties(); }

void Stream::prepare(const Kernel& kernel, size_t parameter_bytes) const {
  gpu_.function(kernel, parameter_bytes, context_id_);
}

void Stream::launch_bytes(const Kernel& kernel, Grid grid, int shared_bytes, const void* parameters,
                          size_t parameter_bytes) const {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (grid.x >> 31 != 0 || grid.y >> 16 != 0 || grid.z >> 16 != 0) {
    fail_value("the problem needs ", grid.x, " x ", grid.y, " x ", grid.z, " blocks of ",
               kernel.entry(), "; a GPU launches at most 2147483647 x 65535 x 65535");
  }
  if (shared_bytes > device().shared_bytes_per_block) {
    fail(TRUEATTN_INTERNAL_ERROR, kernel.entry(), " needs ", shared_bytes,
         " bytes of shared memory; ", device().name, " has ", device().shared_bytes_per_block);
  }
  if (parameter_bytes > 4096 && driver().version < 12010) {
    fail(TRUEATTN_UNAVAILABLE, kernel.entry(), " takes ", parameter_bytes,
         " bytes of parameters, which needs a driver for CUDA 12.1; this one is for ",
         cuda_version_text(driver().version));
  }
  void* function = gpu_.function(kernel, parameter_bytes, context_id_);
  if (prepare_only_) return;
  log_kernel("launching", kernel);
  void* argument = const_cast<void*>(parameters);
  const int result = driver().launch(function, static_cast<u32>(grid.x), static_cast<u32>(grid.y),
                                     static_cast<u32>(grid.z), kernel.threads(), 1, 1, shared_bytes,
                                     stream_, &argument, nullptr);
  if (result != cu::kSuccess) driver().fail_with(result, concat("launch ", kernel.entry()));
}

void Stream::fill_bytes(void* data, u8 value, size_t bytes) const {
  if (bytes == 0 || prepare_only_) return;
  driver().check(driver().fill_bytes(reinterpret_cast<u64>(data), value, bytes, stream_),
                 "fill memory");
}

TensorMap Stream::encode_tensor_map(const TensorMapLayout& layout) const {
  if (prepare_only_) return {};
  std::array<u64, TensorMapLayout::kMaxRank> size{};
  std::array<u64, TensorMapLayout::kMaxRank> stride{};
  std::array<u32, TensorMapLayout::kMaxRank> box{};
  std::array<u32, TensorMapLayout::kMaxRank> step{};
  for (int axis = 0; axis < layout.rank; ++axis) {
    size.at(axis) = layout.size[axis];
    stride[axis] = layout.stride_bytes[axis];
    box[axis] = layout.box[axis];
    step[axis] = 1;
  }
  TensorMap map{};
  driver().check(driver().encode_tensor_map(
                     &map, tensor_map_type(layout.type), layout.rank,
                     const_cast<void*>(layout.data), size.data(), &stride[1], box.data(),
                     step.data(), /*interleave=*/0, size_code(layout.swizzle_bytes, 32),
                     size_code(layout.l2_promotion_bytes, 64), /*fill_with_nan=*/0),
                 "encode a tensor map");
  // A copy: GCC 12 may misalign a returned temporary, and the driver refuses to encode into that.
  return TensorMap(map);
}

}  // namespace trueattn::cuda
