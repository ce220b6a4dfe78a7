// Contexts, threads, graphs and the caches, seen through the C ABI.
#include <gtest/gtest.h>

#include <filesystem>
#include <thread>

#include "support/cuda_device.h"
#include "support/reference.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace trueattn::testing {
namespace {

// Tests that need a kernel that is not loaded yet each take a type of their own.
Case problem_of(int64_t length, DType type = DType::kBFloat16, uint64_t seed = 0) {
  Case problem = plain_case(type, {.batch = {2}, .q_len = length, .kv_len = length}, seed);
  problem.causal = true;
  return problem;
}

Case forward_only(Case problem) {
  problem.gradients.clear();
  return problem;
}

void* current_context() {
  void* context = nullptr;
  call_driver("cuCtxGetCurrent", &context);
  return context;
}

TEST(Runtime, LeavesTheCallersContextCurrent) {
  const Case problem = forward_only(problem_of(70));
  CudaDevice device;
  Call call(problem, device);
  EXPECT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
  EXPECT_EQ(current_context(), nullptr);
  for (const int other : {gpu_ids().front(), gpu_ids().back()}) {
    CudaDevice(other).with_context([&] {
      void* before = current_context();
      EXPECT_EQ(call.forward(), TRUEATTN_OK) << trueattn_last_error();
      EXPECT_EQ(current_context(), before);
    });
  }
  expect_matches_reference(problem, call.results());
}

TEST(Runtime, RestoresTheContextAfterAFailure) {
  if (!emulated()) GTEST_SKIP() << "needs the emulator to make a launch fail";
  const Case problem = forward_only(problem_of(70));
  CudaDevice device;
  Call call(problem, device);
  emulator::controls().on_launch = [](const auto&) { throw std::runtime_error("out of order"); };
  EXPECT_EQ(call.forward(), TRUEATTN_DEVICE_ERROR);
  EXPECT_NE(std::string(trueattn_last_error()).find("out of order"), std::string::npos);
  EXPECT_EQ(current_context(), nullptr);
  emulator::controls().on_launch = nullptr;
  EXPECT_EQ(call.forward(), TRUEATTN_OK);
}

// A context that is not the primary one, with the default stream.
class DeviceWithOwnContext : public CudaDevice {
 public:
  DeviceWithOwnContext() { call_driver("cuCtxCreate_v2", &context_, 0U, id().id); }
  ~DeviceWithOwnContext() override { call_driver("cuCtxDestroy_v2", context_); }
  DeviceWithOwnContext(const DeviceWithOwnContext&) = delete;
  DeviceWithOwnContext& operator=(const DeviceWithOwnContext&) = delete;

  trueattn_context context() const override { return Device::context(); }
  void with_context(const std::function<void()>& action) const override { action(); }

 private:
  void* context_ = nullptr;
};

TEST(Runtime, UsesTheCallersOwnContextAndOutlivesIt) {
  const Case problem = forward_only(problem_of(70));
  for (int round = 0; round < 2; ++round) {
    DeviceWithOwnContext device;
    expect_matches_reference(problem, run(problem, device));
  }
}

TEST(Runtime, ServesThreadsOnSeveralGpusAndCompilesOnceForEach) {
  const Case problem = forward_only(problem_of(70, DType::kFloat16));
  const auto run_on = [&](size_t index) {
    CudaDevice device(gpu_for(index));
    expect_matches_reference(problem, run(problem, device));
  };
  const int at_first = emulator::compile_count();
  run_on(0);
  const int for_one_gpu = emulator::compile_count() - at_first;
  {
    std::vector<std::jthread> threads;
    for (size_t i = 0; i < 9; ++i) threads.emplace_back(run_on, i % 3);
  }
  EXPECT_EQ(emulator::compile_count() - at_first, 3 * for_one_gpu);
}

TEST(Runtime, CapturesAFirstCallInAGraph) {
  const Case problem = problem_of(70, DType::kFloat32);
  CudaDevice device;
  Call call(problem, device);
  call.context.workspace_bytes = 16 << 20;
  call.context.workspace = device.allocate(call.context.workspace_bytes);
  void* stream = call.context.stream;
  void* graph = nullptr;
  void* executable = nullptr;
  device.with_context([&] {
    call_driver("cuStreamBeginCapture_v2", stream, /*global mode*/ 0);
    EXPECT_EQ(trueattn_attention_forward(&call.inputs, &call.outputs, &call.context), TRUEATTN_OK)
        << trueattn_last_error();
    EXPECT_EQ(
        trueattn_attention_backward(&call.inputs, &call.outputs, &call.gradients, &call.context),
        TRUEATTN_OK)
        << trueattn_last_error();
    call_driver("cuStreamEndCapture", stream, &graph);
    call_driver("cuGraphInstantiateWithFlags", &executable, graph, u64{0});
  });
  EXPECT_EQ(call.results().at("out").storage.front(), 0xff) << "capturing must run nothing";
  // The second replay finds the workspace as the first left it.
  for (int replay = 0; replay < 2; ++replay) {
    device.with_context([&] { call_driver("cuGraphLaunch", executable, stream); });
    expect_matches_reference(problem, call.results());
  }
  call_driver("cuGraphExecDestroy", executable);
  call_driver("cuGraphDestroy", graph);
}

TEST(Runtime, CompilesNothingForANewLength) {
  if (!emulated()) GTEST_SKIP() << "needs the emulator to count compiles";
  emulator::controls().dry_run = true;
  const auto step = [](int64_t q_len, int64_t kv_len, int64_t batch, int device_id) {
    Case problem =
        plain_case(DType::kBFloat16, {.batch = {batch}, .q_len = q_len, .kv_len = kv_len});
    problem.with("bias", {DType::kBFloat16, {q_len, kv_len}});
    problem.dropout = 0.1;
    CudaDevice device(device_id);
    run(problem, device);
  };
  for (const int id : gpu_ids()) {
    step(200, 200, 2, id);
    const int compiles = emulator::compile_count();
    for (const auto& [q_len, kv_len] : {std::pair{136, 136}, {256, 256}, {333, 1000}, {700, 72}}) {
      step(q_len, kv_len, 3, id);
      EXPECT_EQ(emulator::compile_count(), compiles) << q_len << " x " << kv_len << " on " << id;
    }
  }
}

TEST(Runtime, APreparedCallLoadsNothingMore) {
  if (!emulated()) GTEST_SKIP() << "needs the emulator to count compiles";
  emulator::controls().dry_run = true;
  int launches = 0;
  emulator::controls().on_launch = [&](const auto&) { ++launches; };
  Choices choices;
  choices.layouts = {Layout::kDense};
  choices.most_work = 1e6;
  for (uint64_t seed = 0; seed < 60; ++seed) {
    const Case problem = random_case(seed, choices);
    SCOPED_TRACE(describe(problem));
    CudaDevice device(seed % 2 == 0 ? *gpu_with(90) : gpu_for(seed));
    Call call(problem, device);
    const trueattn_context preparing{sizeof(preparing), nullptr, 0,
                                     nullptr,           0,       TRUEATTN_PREPARE_ONLY};
    launches = 0;
    ASSERT_EQ(trueattn_attention_forward(&call.inputs, &call.outputs, &preparing), TRUEATTN_OK);
    const bool trains = !problem.gradients.empty();
    if (trains) {
      ASSERT_EQ(
          trueattn_attention_backward(&call.inputs, &call.outputs, &call.gradients, &preparing),
          TRUEATTN_OK);
    }
    EXPECT_EQ(launches, 0);
    const int compiles = emulator::compile_count();
    ASSERT_EQ(call.forward(), TRUEATTN_OK);
    ASSERT_EQ(trains ? call.backward() : TRUEATTN_OK, TRUEATTN_OK);
    EXPECT_EQ(emulator::compile_count(), compiles);
  }
}

// Exits with the number of compiles that a call takes in a new process.
void count_compiles_in_a_child() {
  emulator::controls().dry_run = true;
  const int before = emulator::compile_count();
  CudaDevice device;
  run(forward_only(problem_of(70, DType::kFloat64)), device);
  _exit(emulator::compile_count() - before);
}

TEST(Runtime, ASecondProcessCompilesOnlyWhatIsDamaged) {
  if (!emulated()) GTEST_SKIP() << "needs the emulator to count compiles";
  const TemporaryFolder folder;
  const ScopedVariable cache("TRUEATTN_CACHE_DIR", folder.path().c_str());
  const auto compiled = [](int status) { return WIFEXITED(status) && WEXITSTATUS(status) > 0; };
  EXPECT_EXIT(count_compiles_in_a_child(), compiled, "");
  EXPECT_EXIT(count_compiles_in_a_child(), ::testing::ExitedWithCode(0), "");
  std::filesystem::resize_file(*std::filesystem::directory_iterator(folder.path()), 100);
  EXPECT_EXIT(count_compiles_in_a_child(), ::testing::ExitedWithCode(1), "");
  EXPECT_EXIT(count_compiles_in_a_child(), ::testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace trueattn::testing
