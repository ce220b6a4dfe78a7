#include "cuda/runtime/kernel_sources.h"

#include <filesystem>
#include <vector>

#include "base/error.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

namespace fs = std::filesystem;

constexpr const char* kVariable = "TRUEATTN_CUDA_SOURCES";

}  // namespace

std::map<std::string, std::string> read_kernel_sources(const std::string& folder) {
  if (!fs::is_directory(fs::path(folder) / "cuda/kernels")) {
    fail_value(kVariable, " is ", folder, "; expected a copy of trueattn's src folder");
  }
  std::map<std::string, std::string> sources;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
    const fs::path& path = entry.path();
    if (path.extension() == ".h" || path.extension() == ".cuh" || path.extension() == ".inl") {
      sources[path.lexically_relative(folder)] = read_file(path);
    }
  }
  for (const EmbeddedFile& built : embedded_files()) {
    if (std::string_view(built.name).ends_with(".h") && sources[built.name] != built.text) {
      fail_value(kVariable, " has another ", built.name,
                 " than the library was built with; expected changes only in .cuh and .inl files, "
                 "or a new build");
    }
  }
  return sources;
}

std::span<const EmbeddedFile> kernel_sources() {
  const std::string folder(environment(kVariable));
  if (folder.empty()) return embedded_files();
  static const std::map<std::string, std::string> kTexts = read_kernel_sources(folder);
  static const std::vector<EmbeddedFile> kFiles = [] {
    std::vector<EmbeddedFile> files;
    files.reserve(kTexts.size());
    for (const auto& [name, text] : kTexts) files.push_back({name.c_str(), text.c_str()});
    return files;
  }();
  return kFiles;
}

}  // namespace trueattn::cuda
