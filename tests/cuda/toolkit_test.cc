// Holds the runtime's own declarations to a CUDA toolkit's headers, driver stub and NVRTC.
#include <cuda.h>
#include <gmock/gmock.h>
#include <xmmintrin.h>

#include "base/error.h"
#include "cuda/kernels/tensor_map.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/kernel.h"
#include "cuda/runtime/nvrtc_search.h"

namespace trueattn::cuda {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

TEST(Toolkit, HasTheSameConstants) {
  const std::vector<std::pair<int, int>> pairs = {
      {cu::kSuccess, CUDA_SUCCESS},
      {cu::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY},
      {cu::kNoDevice, CUDA_ERROR_NO_DEVICE},
      {cu::kMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {cu::kL2Bytes, CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE},
      {cu::kCapabilityMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {cu::kCapabilityMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {cu::kSharedPerMultiprocessor, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR},
      {cu::kSharedPerBlockOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
      {cu::kStaticSharedBytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES},
      {cu::kMaxDynamicSharedBytes, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES},
      {cu::kRelaxedCapture, CU_STREAM_CAPTURE_MODE_RELAXED},
      {cu::kUInt8, CU_TENSOR_MAP_DATA_TYPE_UINT8},
      {cu::kUInt32, CU_TENSOR_MAP_DATA_TYPE_UINT32},
      {cu::kInt32, CU_TENSOR_MAP_DATA_TYPE_INT32},
      {cu::kUInt64, CU_TENSOR_MAP_DATA_TYPE_UINT64},
      {cu::kInt64, CU_TENSOR_MAP_DATA_TYPE_INT64},
      {cu::kFloat16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
      {cu::kFloat32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32},
      {cu::kFloat64, CU_TENSOR_MAP_DATA_TYPE_FLOAT64},
      {cu::kBFloat16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},
      {sizeof(TensorMap), sizeof(CUtensorMap)}};
  for (size_t i = 0; i < pairs.size(); ++i) EXPECT_EQ(pairs[i].first, pairs[i].second) << i;
}

template <class Result, class... Arguments>
std::vector<size_t> argument_sizes(Result (* /*function*/)(Arguments...)) {
  return {sizeof(Result), sizeof(Arguments)...};  // NOLINT(bugprone-sizeof-expression)
}

// The stub exports every function, so this also checks each name's version suffix.
TEST(Toolkit, HasTheSameFunctions) {
  const Driver ours{SharedLibrary(TRUEATTN_DRIVER_STUB), 0};
  const auto same = [&](auto* mine, const char* name, auto* theirs) {
    EXPECT_EQ(reinterpret_cast<void*>(mine), ours.library.symbol(name).address) << name;
    EXPECT_EQ(argument_sizes(mine), argument_sizes(theirs)) << name;
  };
#define QUOTE(name) #name
#define SAME(member, function) same(ours.member, QUOTE(function), decltype(&(function)){})
  SAME(error_name, cuGetErrorName);
  SAME(error_string, cuGetErrorString);
  SAME(init, cuInit);
  SAME(device_count, cuDeviceGetCount);
  SAME(device, cuDeviceGet);
  SAME(device_name, cuDeviceGetName);
  SAME(device_attribute, cuDeviceGetAttribute);
  SAME(retain_primary_context, cuDevicePrimaryCtxRetain);
  SAME(current_context, cuCtxGetCurrent);
  SAME(current_device, cuCtxGetDevice);
  SAME(context_id, cuCtxGetId);
  SAME(push_context, cuCtxPushCurrent);
  SAME(pop_context, cuCtxPopCurrent);
  SAME(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  SAME(load_module, cuModuleLoadData);
  SAME(module_function, cuModuleGetFunction);
  SAME(function_attribute, cuFuncGetAttribute);
  SAME(set_function_attribute, cuFuncSetAttribute);
  SAME(launch, cuLaunchKernel);
  SAME(fill_bytes, cuMemsetD8Async);
  SAME(encode_tensor_map, cuTensorMapEncodeTiled);
}

TEST(Toolkit, ItsStubIsNotTakenForADriver) {
  EXPECT_THAT([] { load_driver(TRUEATTN_DRIVER_STUB); },
              ThrowsMessage<Error>(HasSubstr("the toolkit's stub")));
}

std::string compile(const char* body, size_t parameter_bytes) {
  const Nvrtc nvrtc = choose_nvrtc(nvrtc_candidates(loaded_libraries()), 13000, 90);
  const std::string text = concat(
      "#include \"cuda/kernels/ptx.cuh\"\n"
      "namespace trueattn::cuda {\n"
      "template <class Settings> TRUEATTN_DEVICE void test(float* const& x) {",
      body, "}}");
  const Kernel kernel = Kernel("test.cuh", "test", 64).set({{"kType", DType::kFloat16}});
  std::vector<EmbeddedFile> files(embedded_files().begin(), embedded_files().end());
  files.push_back({kernel.file(), text.c_str()});
  return nvrtc.compile(with_headers(kernel.source(parameter_bytes), files), nvrtc.options(90))
      .cubin;
}

TEST(RealNvrtc, CompilesAVariantToACubin) {
  const std::string cubin = compile("*x = ptx::pack<Settings::kType>(x[1], x[2]);", 8);
  EXPECT_THAT(cubin, ::testing::StartsWith("\177ELF"));
  EXPECT_THAT(cubin, HasSubstr(".text.trueattn_test"));
}

TEST(RealNvrtc, IgnoresTheCallersFloatingPointMode) {
  constexpr unsigned kFlushSubnormals = 0x8040;
  const char* body = "x[0] *= 1e-20F * 1e-20F; x[1] = ptx::exp2(-140.5F) + ptx::sqrt(1e-40F);";
  const std::string expected = compile(body, 8);
  const unsigned mode = _mm_getcsr();
  _mm_setcsr(mode | kFlushSubnormals);
  const std::string cubin = compile(body, 8);
  EXPECT_EQ(_mm_getcsr() & kFlushSubnormals, kFlushSubnormals);
  _mm_setcsr(mode);
  EXPECT_TRUE(cubin == expected);
}

TEST(RealNvrtc, FailsWithTheCompilersLog) {
  EXPECT_THAT([] { compile("*x = missing;", 8); },
              ThrowsMessage<Error>(HasSubstr("\"missing\" is undefined")));
  EXPECT_THAT([] { compile("", 12); }, ThrowsMessage<Error>(HasSubstr("static assertion failed")));
}

}  // namespace
}  // namespace trueattn::cuda
