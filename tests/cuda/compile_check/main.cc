// Compiles the kernels that launch plans ask for with the real NVRTC, and checks what results.
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <mutex>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "compile_check/demands.h"
#include "compile_check/workloads.h"
#include "cuda/runtime/nvrtc_search.h"
#include "support/cuda_device.h"
#include "support/temporary_folder.h"

namespace trueattn::testing {
namespace {

constexpr const char* kUsage =
    "compile_check [--arch 90]... [--only ENTRY] [--keep FOLDER] [--list] [PROBLEM]...\n"
    "With no problem, compiles a set that covers every kernel, setting and architecture.\n"
    "--only takes the kernels whose names contain ENTRY. --list compiles nothing.\n"
    "--keep writes each kernel's source and cubin, for nvdisasm.\n";

struct Options {
  std::vector<int> architectures;
  std::vector<std::string> problems;
  std::string only;
  std::filesystem::path keep;
  bool list = false;
};

Options read_options(const std::vector<std::string>& words) {
  Options options;
  for (size_t i = 0; i < words.size(); ++i) {
    const bool has_value = i + 1 < words.size();
    if (words[i] == "--arch" && has_value) {
      options.architectures.push_back(std::stoi(words[++i]));
    } else if (words[i] == "--only" && has_value) {
      options.only = words[++i];
    } else if (words[i] == "--keep" && has_value) {
      options.keep = words[++i];
    } else if (words[i] == "--list") {
      options.list = true;
    } else if (words[i].starts_with("-")) {
      fail_value(kUsage, kProblemLineHelp);
    } else {
      options.problems.push_back(words[i]);
    }
  }
  if (options.architectures.empty()) {
    for (const auto& gpu : std::span(emulator::kGpus).first(emulator::kSupportedGpus)) {
      options.architectures.push_back(gpu.architecture);
    }
  }
  return options;
}

std::vector<Variant> variants_of(const std::vector<Workload>& workloads, const Options& options) {
  std::vector<Variant> variants;
  for (const int architecture : options.architectures) {
    const std::optional<int> device_id = gpu_with(architecture);
    if (!device_id) fail_value("there are no plans for sm_", architecture);
    for (const Workload& workload : workloads) collect(workload, *device_id, variants);
  }
  std::erase_if(variants, [&](const Variant& variant) {
    return variant.entry.find(options.only) == std::string::npos;
  });
  return variants;
}

std::vector<Variant> choose_variants(const Options& options) {
  std::vector<Workload> workloads(options.problems.size());
  std::transform(options.problems.begin(), options.problems.end(), workloads.begin(),
                 attention_workload);
  if (!workloads.empty()) return variants_of(workloads, options);
  std::vector<Variant> chosen = variants_of(common_workloads(), options);
  Options hopper = options;
  std::erase_if(hopper.architectures, [](int architecture) { return architecture != 90; });
  for (Variant& variant : variants_of(hopper_workloads(), hopper)) {
    if (variant.entry.starts_with("hopper")) chosen.push_back(std::move(variant));
  }
  add_cover(variants_of(rare_workloads(), options), chosen);
  // The rare ones are the likeliest to fail.
  std::reverse(chosen.begin(), chosen.end());
  return chosen;
}

// The lines in which the compiler warns, or says that it gave up on speed.
std::string remarks_in(const std::string& log) {
  std::string remarks;
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("warning") == std::string::npos && line.find("(C7") == std::string::npos)
      continue;
    remarks += concat("    ", line, "\n");
  }
  return remarks;
}

std::string describe(const Variant& variant) {
  std::string text = concat(variant.entry, " [", variant.origin, "]");
  for (const std::string& setting : variant.settings) {
    if (!setting.ends_with("=false")) text += " " + setting.substr(1, setting.rfind("=true") - 1);
  }
  return text;
}

// Unlike the time of day, this does not depend on what else the machine is doing.
double thread_seconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

class Checker {
 public:
  Checker(const cuda::Nvrtc& nvrtc, const Options& options) : nvrtc_(nvrtc), options_(options) {}

  void check(const Variant& variant, size_t index) {
    try {
      compile(variant, index);
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      ++failures_;
      std::cout << "FAILED: sm_" << variant.architecture << " " << describe(variant) << "\n"
                << error.what() << std::endl;
    }
  }

  int summarise(size_t count) const {
    std::printf("%zu kernels: %d failed, %d spill; the slowest compiled in %.1f s\n", count,
                failures_, spilling_, slowest_);
    return failures_ == 0 && count > 0 ? 0 : 1;
  }

 private:
  void compile(const Variant& variant, size_t index) {
    std::vector<std::string> flags = nvrtc_.options(variant.architecture);
    flags.emplace_back("--ptxas-options=--verbose");
    // It changes no instruction, and tells the machine-code check where each came from.
    if (variant.entry.starts_with("hopper")) flags.emplace_back("--generate-line-info");
    // From 12.9 on, NVRTC may answer from the driver's cache, without a log.
    if (nvrtc_.version() >= 12090) flags.emplace_back("--no-cache");
    const double start = thread_seconds();
    const auto [cubin, log] = nvrtc_.compile(variant.program, flags);
    const double seconds = thread_seconds() - start;
    const std::string stem = (options_.keep.empty() ? scratch_.path() : options_.keep) /
                             concat(index, "_", variant.entry, "_sm", variant.architecture);
    std::ofstream(stem + ".cu") << variant.program.source;
    std::ofstream(stem + ".cubin", std::ios::binary) << cubin;
    const Resources used = check_demands(variant, log, stem + ".cubin");
    const std::string tile = used.tile_instructions ? concat(*used.tile_instructions) : "-";
    const std::lock_guard lock(mutex_);
    spilling_ += used.spilled_bytes > 0 ? 1 : 0;
    slowest_ = std::max(slowest_, seconds);
    std::printf("%3zu %4d %9d %7d %5d %6d %4s %7.1f  %s\n%s", index, variant.architecture,
                used.registers, used.spilled_bytes, used.stack_bytes, variant.shared_bytes,
                tile.c_str(), seconds, describe(variant).c_str(), remarks_in(log).c_str());
    std::fflush(stdout);
  }

  const cuda::Nvrtc& nvrtc_;
  const Options& options_;
  TemporaryFolder scratch_;
  std::mutex mutex_;
  int failures_ = 0;
  int spilling_ = 0;
  double slowest_ = 0;
};

int run_check(const Options& options) {
  const cuda::Nvrtc nvrtc = cuda::choose_nvrtc(
      cuda::nvrtc_candidates(cuda::loaded_libraries()), /*driver_version=*/13000,
      *std::max_element(options.architectures.begin(), options.architectures.end()));
  use_emulator();
  const std::vector<Variant> variants = choose_variants(options);
  if (options.list) {
    for (const Variant& v : variants) std::cout << v.architecture << " " << describe(v) << "\n";
    return 0;
  }
  if (!options.keep.empty()) std::filesystem::create_directories(options.keep);
  std::cout << "NVRTC " << cuda::cuda_version_text(nvrtc.version())
            << "; spills, stack and shared memory are in bytes; tile is instructions for each\n"
            << "  #   sm registers spilled stack shared tile seconds  kernel [problem] settings"
            << std::endl;
  Checker checker(nvrtc, options);
  std::atomic<size_t> next = 0;
  std::vector<std::thread> workers(options.problems.empty() ? std::thread::hardware_concurrency()
                                                            : 1);
  for (std::thread& worker : workers) {
    worker = std::thread([&] {
      for (size_t i = next++; i < variants.size(); i = next++) checker.check(variants[i], i);
    });
  }
  for (std::thread& worker : workers) worker.join();
  return checker.summarise(variants.size());
}

}  // namespace
}  // namespace trueattn::testing

int main(int argc, char** argv) {
  try {
    return trueattn::testing::run_check(trueattn::testing::read_options({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
