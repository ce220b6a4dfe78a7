// Tile shapes and kernel sources that are chosen at run time.
#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "cuda/runtime/kernel_sources.h"
#include "support/attention_check.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace trueattn::testing {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Case causal_problem(int64_t dim = 64) {
  Case problem = plain_case(DType::kBFloat16, {{2}, 200, 200, 2, 1, dim, dim});
  problem.causal = true;
  return problem;
}

// Checks the results, and returns each launched kernel's source by its symbol.
std::map<std::string, std::string> kernels_under(const char* tiles, int architecture) {
  const ScopedVariable chosen("TRUEATTN_CUDA_TILES", tiles);
  std::map<std::string, std::string> sources;
  emulator::controls().on_launch = [&](const emulator::Launch& launch) {
    sources[launch.symbol] = launch.program->source;
  };
  check_attention(causal_problem(), *gpu_with(architecture));
  emulator::controls().on_launch = nullptr;
  return sources;
}

TEST(Tiles, OfTheHopperKernelsCanBeChosen) {
  auto kernels = kernels_under(
      "hopper_forward.queries=128,hopper_forward.keys=64,hopper_backward.queries=64,"
      "hopper_backward.own_stages=1,interleaved=1",
      90);
  EXPECT_THAT(kernels["trueattn_hopper_forward"],
              AllOf(HasSubstr("kQueries = 128;"), HasSubstr("kKeys = 64;")));
  EXPECT_THAT(kernels["trueattn_hopper_backward"],
              AllOf(HasSubstr("kQueries = 64;"), HasSubstr("kOwnStages = 1;")));
}

TEST(Tiles, OfThePortableKernelsCanBeChosen) {
  auto kernels = kernels_under("portable_forward.warps=8,portable_backward.keys=64", 80);
  EXPECT_THAT(kernels["trueattn_portable_forward"], HasSubstr("kThreads = 256;"));
  EXPECT_THAT(kernels["trueattn_portable_backward"], HasSubstr("kKeys = 64;"));
}

TEST(Tiles, ThatDoNotExistAreRefused) {
  emulator::controls().dry_run = true;
  const std::map<std::string, std::string> refusals = {
      {"keys=64", "names \"keys\"; expected one of hopper_forward.queries"},
      {"interleaved", "the value \"\""},
      {"hopper_forward.keys=96", "expected 64 to 128 in steps of 64"},
      {"hopper_forward.queries=192", "a shape that hopper_forward has"},
      {"hopper_backward.queries=128", "a shape that hopper_backward has"},
      {"portable_forward.keys=96", "a shape that portable_forward has"},
      {"portable_backward.queries=96", "a shape that portable_backward has"}};
  for (const auto& refusal : refusals) {
    const ScopedVariable chosen("TRUEATTN_CUDA_TILES", refusal.first.c_str());
    CudaDevice device(*gpu_with(90));
    EXPECT_THAT([&] { run(causal_problem(128), device); },
                ThrowsMessage<std::exception>(HasSubstr(refusal.second)));
  }
}

TEST(Sources, MayDifferOnlyInWhatTheHostDoesNotCompile) {
  const TemporaryFolder folder;
  const auto read = [&] { return cuda::read_kernel_sources(folder.path()); };
  const auto append = [&](const char* name, const char* text) {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    std::ofstream(folder.path() / name, std::ios::app) << text;
  };
  EXPECT_THAT(read, ThrowsMessage<Error>(HasSubstr("expected a copy of trueattn's src")));
  for (const cuda::EmbeddedFile& file : cuda::embedded_files()) append(file.name, file.text);
  append("cuda/kernels/attention/hopper/forward.cuh", "// Edited");
  EXPECT_THAT(read().at("cuda/kernels/attention/hopper/forward.cuh"),
              ::testing::EndsWith("// Edited"));
  append("cuda/kernels/attention/hopper/layout.h", "// Edited");
  EXPECT_THAT(read,
              ThrowsMessage<Error>(HasSubstr("another cuda/kernels/attention/hopper/layout.h")));
}

}  // namespace
}  // namespace trueattn::testing
