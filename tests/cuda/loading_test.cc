// Finding the driver and NVRTC, and what users are told when that fails.
#include <gmock/gmock.h>

#include <clocale>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "cuda/runtime/nvrtc_search.h"
#include "support/cuda_device.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace trueattn::testing {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

template <class Action>
std::string unavailable(const Action& action) {
  try {
    action();
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), TRUEATTN_UNAVAILABLE);
    return error.what();
  }
  return "no error";
}

std::string driver_error(const char* name = TRUEATTN_STAND_IN) {
  return unavailable([&] { cuda::load_driver(name); });
}

std::string nvrtc_error(int driver_version, int architecture) {
  return unavailable(
      [&] { cuda::choose_nvrtc({TRUEATTN_STAND_IN}, driver_version, architecture); });
}

TEST(Driver, IsMissing) {
  EXPECT_THAT(driver_error("/nowhere/libcuda.so.1"),
              AllOf(HasSubstr("driver was not found"), HasSubstr("/nowhere/libcuda.so.1"),
                    HasSubstr("Install release 525")));
}

TEST(Driver, IsAnotherLibrary) {
  EXPECT_THAT(driver_error("libm.so.6"), HasSubstr("has no function cuDriverGetVersion"));
}

TEST(Driver, IsTooOld) {
  emulator::controls().driver_version = 11080;
  EXPECT_THAT(driver_error(), HasSubstr("supports CUDA 11.8; expected 12.0 or later"));
}

TEST(Driver, SeesNoGpu) {
  emulator::controls().init_result = cuda::cu::kNoDevice;
  EXPECT_THAT(driver_error(), AllOf(HasSubstr("no GPU"), HasSubstr("CUDA_VISIBLE_DEVICES")));
}

TEST(Gpu, IsTooOld) {
  EXPECT_THAT(unavailable([] { cuda::device_properties(6); }),
              HasSubstr("GPU 6 (Emulated GPU 6) is sm_75; expected sm_80 (Ampere) or later"));
}

TEST(Gpu, IsUnknownToTheCompiler) {
  EXPECT_THAT(unavailable([] { cuda::describe_device(7); }),
              AllOf(HasSubstr("NVRTC 13.0 is too old for sm_990"), HasSubstr("pip install")));
}

TEST(Gpu, DoesNotExist) {
  for (const int id : {-1, 8}) {
    EXPECT_THAT([&] { cuda::device_properties(id); },
                ::testing::ThrowsMessage<Error>(HasSubstr(concat("id is ", id, "; expected"))));
  }
}

TEST(Gpu, IsDescribed) {
  const ScopedVariable unset("TRUEATTN_CUDA_PORTABLE", "0");
  const std::string plain = cuda::describe_device(3);
  EXPECT_EQ(plain,
            "Emulated GPU 3 (sm_90), driver for CUDA 13.0, NVRTC 13.0 at " TRUEATTN_STAND_IN);
  const ScopedVariable forced("TRUEATTN_CUDA_PORTABLE", "1");
  EXPECT_EQ(cuda::describe_device(3), plain + ", portable kernels forced");
}

TEST(Gpu, KeepsToThePortableKernelsWithAnOldCompiler) {
  // The process has chosen each GPU's compiler already, so a new one must start.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const ScopedVariable old("TRUEATTN_EMULATOR_NVRTC_VERSION", "12030");
  const auto describe_and_exit = [] {
    std::cerr << cuda::describe_device(3);
    _exit(cuda::uses_hopper_kernels(cuda::device_properties(3)) ? 1 : 0);
  };
  EXPECT_EXIT(describe_and_exit(), ::testing::ExitedWithCode(0), "need NVRTC 12.4 or later");
  EXPECT_TRUE(cuda::uses_hopper_kernels(cuda::device_properties(3)));
}

TEST(Nvrtc, IsMissing) {
  EXPECT_THAT(unavailable([] { cuda::choose_nvrtc({"/nowhere/libnvrtc.so.12"}, 12040, 80); }),
              AllOf(HasSubstr("pip install --upgrade nvidia-cuda-nvrtc-cu12"),
                    HasSubstr("/nowhere/libnvrtc.so.12")));
}

TEST(Nvrtc, MustSuitTheDriver) {
  EXPECT_THAT(nvrtc_error(12080, 80), HasSubstr("13.0 is too new for the driver"));
  emulator::controls().nvrtc_version = 12090;
  EXPECT_EQ(nvrtc_error(12000, 80), "no error");
  EXPECT_EQ(nvrtc_error(13000, 80), "no error");
  emulator::controls().nvrtc_version = 11080;
  EXPECT_THAT(nvrtc_error(13000, 80), HasSubstr("11.8 is older than 12.1"));
}

TEST(Nvrtc, LaterCandidatesStandInForBrokenOnes) {
  EXPECT_EQ(cuda::choose_nvrtc({"/nowhere", "libm.so.6", TRUEATTN_STAND_IN}, 13000, 80).path(),
            TRUEATTN_STAND_IN);
}

TEST(Nvrtc, TargetsTheExactArchitectureOrTheFirstOfItsFamily) {
  const cuda::Nvrtc nvrtc(TRUEATTN_STAND_IN);
  EXPECT_EQ(nvrtc.options(89)[0], "--gpu-architecture=sm_89");
  EXPECT_EQ(nvrtc.options(90)[0], "--gpu-architecture=sm_90a");
  EXPECT_EQ(nvrtc.options(121)[0], "--gpu-architecture=sm_120");
  EXPECT_EQ(nvrtc.target_for(103), 100);
  EXPECT_EQ(nvrtc.target_for(88), 80);
  EXPECT_EQ(nvrtc.target_for(110), 0);
}

TEST(Nvrtc, LeavesTheThreadsLocale) {
  emulator::controls().nvrtc_version = 12040;
  const cuda::Nvrtc nvrtc(TRUEATTN_STAND_IN);
  const auto before = uselocale(nullptr);
  nvrtc.compile({}, nvrtc.options(80));
  EXPECT_EQ(uselocale(nullptr), before);
}

TEST(Nvrtc, IsTheNewestWhereOldOnesMayMiscompile) {
  // Each opening reports the next version.
  const auto chosen = [](const std::vector<int>& versions, int architecture) {
    emulator::controls().next_nvrtc_versions = {versions.begin(), versions.end()};
    const std::vector<std::string> candidates(versions.size(), TRUEATTN_STAND_IN);
    return cuda::choose_nvrtc(candidates, 13000, architecture).version();
  };
  EXPECT_EQ(chosen({12080, 13020, 13000}, 90), 12080);
  EXPECT_EQ(chosen({12080, 13020, 13000}, 100), 13020);
  EXPECT_EQ(chosen({13000, 13030, 14000}, 120), 13030);
  EXPECT_THAT(cuda::describe_device(*gpu_with(100)), HasSubstr("install a newer one"));
}

TEST(Nvrtc, IsSoughtBesideLoadedLibrariesThenInWheelsThenInToolkits) {
  const TemporaryFolder folder;
  const auto file = [&](const char* name) {
    const fs::path path = folder.path() / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path) << "";
    return path.string();
  };
  const std::string beside = file("artifact/lib/libnvrtc.so.12");
  const std::string in_wheel_13 = file("site/nvidia/cu13/lib/libnvrtc.so.13");
  const std::string in_wheel_12 = file("site/nvidia/cuda_nvrtc/lib/libnvrtc.so.12");
  const std::string in_toolkit = file("toolkit/lib64/libnvrtc.so.13");
  const ScopedVariable home("CUDA_HOME", (folder.path() / "toolkit").c_str());
  EXPECT_THAT(cuda::nvrtc_candidates({}), ElementsAre(TRUEATTN_STAND_IN));
  const ScopedVariable not_chosen("TRUEATTN_NVRTC", nullptr);
  for (const char* package : {"site/torch/lib/libc10.so", "site/jaxlib/libjax_common.so"}) {
    auto found = cuda::nvrtc_candidates({"", file(package), file("artifact/lib/libcudart.so.12")});
    EXPECT_THAT(found, ::testing::Contains("libnvrtc.so.12"));
    found.resize(4);
    EXPECT_THAT(found, ElementsAre(beside, in_wheel_13, in_wheel_12, in_toolkit));
  }
}

}  // namespace
}  // namespace trueattn::testing
