// Compiles the kernels that launch plans ask for with the real NVRTC, and reports their resources.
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

#include "compile_check/workloads.h"
#include "core/error.h"
#include "cuda/runtime/nvrtc_search.h"
#include "support/cuda_device.h"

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

// The number just before `unit` in ptxas's log.
int number_before(const std::string& log, const std::string& unit) {
  const size_t end = log.find(" " + unit);
  if (end == std::string::npos) fail(TRUEATTN_INTERNAL_ERROR, "no", unit, " in the log:\n", log);
  return std::stoi(log.substr(log.rfind(' ', end - 1)));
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

// Warps trade registers on the premise that the block starts with all that it may have. With fewer,
// those that wait for more would hang.
void check_register_trade(const Variant& variant, const std::string& log) {
  const auto trades = [](const auto& header) {
    return header.second.find("setmaxnreg") != std::string::npos;
  };
  if (std::ranges::none_of(variant.program.headers, trades)) return;
  const int share = 65536 / variant.threads / 8 * 8;
  if (number_before(log, "registers") != share || log.find("setmaxnreg") != std::string::npos) {
    fail(TRUEATTN_INTERNAL_ERROR, "setmaxnreg needs ", share, " registers at the start:\n", log);
  }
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
    flags.emplace_back("--generate-line-info");
    // From 12.9 on, NVRTC may answer from the driver's cache, without a log.
    if (nvrtc_.version() >= 12090) flags.emplace_back("--no-cache");
    const double start = thread_seconds();
    const auto [cubin, log] = nvrtc_.compile(variant.program, flags);
    const double seconds = thread_seconds() - start;
    if (!options_.keep.empty()) {
      const std::string stem =
          options_.keep / concat(index, "_", variant.entry, "_sm", variant.architecture);
      std::ofstream(stem + ".cu") << "// " << variant.origin << "\n" << variant.program.source;
      std::ofstream(stem + ".cubin", std::ios::binary) << cubin;
    }
    check_register_trade(variant, log);
    if (log.find("serialized") != std::string::npos) {
      fail(TRUEATTN_INTERNAL_ERROR, "products no longer run asynchronously:\n", log);
    }
    const int spilled = number_before(log, "bytes spill stores");
    const std::lock_guard lock(mutex_);
    spilling_ += spilled > 0 ? 1 : 0;
    slowest_ = std::max(slowest_, seconds);
    std::printf("%3zu %4d %9d %7d %5d %6d %7.1f  %s\n%s", index, variant.architecture,
                number_before(log, "registers"), spilled, number_before(log, "bytes stack frame"),
                variant.shared_bytes, seconds, describe(variant).c_str(), remarks_in(log).c_str());
    std::fflush(stdout);
  }

  const cuda::Nvrtc& nvrtc_;
  const Options& options_;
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
            << "; spills, stack and shared memory are in bytes\n"
            << "  #   sm registers spilled stack shared seconds  kernel [problem] settings"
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
