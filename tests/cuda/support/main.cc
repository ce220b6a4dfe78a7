// Runs a program's tests on the emulator, or with --on-gpu on the real GPUs.
#include <gtest/gtest.h>

#include <iostream>

#include "base/error.h"
#include "support/cuda_device.h"

namespace trueattn::testing {
namespace {

constexpr int kSkipped = 77;

class ResetEmulator : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& /*test*/) override { emulator::controls() = {}; }
};

int run_tests(bool on_gpu) {
  if (!on_gpu) use_emulator();
  try {
    for (const int id : gpu_ids()) {
      if (on_gpu) std::cout << cuda::describe_device(id) << "\n";
    }
  } catch (const Error& error) {
    std::cout << "Skipped: " << error.what() << "\n";
    return on_gpu ? kSkipped : 1;
  }
  ::testing::UnitTest::GetInstance()->listeners().Append(new ResetEmulator);
  return RUN_ALL_TESTS();
}

}  // namespace
}  // namespace trueattn::testing

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  return trueattn::testing::run_tests(argc > 1 && std::string(argv[1]) == "--on-gpu");
}
