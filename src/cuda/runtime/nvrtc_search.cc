#include "cuda/runtime/nvrtc_search.h"

#include <link.h>

#include <algorithm>
#include <filesystem>
#include <optional>

#include "base/error.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

namespace fs = std::filesystem;

// The oldest that the kernels have been compiled with.
constexpr int kOldestNvrtc = 12010;
constexpr std::array kLibraryNames = {"libnvrtc.so.13", "libnvrtc.so.12"};

void add_once(std::vector<std::string>& list, const std::string& item) {
  if (std::find(list.begin(), list.end(), item) == list.end()) list.push_back(item);
}

// The folders that hold the Python packages to which these libraries belong.
std::vector<std::string> package_roots(const std::vector<std::string>& libraries) {
  std::vector<std::string> roots;
  for (const char* package : {"/torch/", "/jax_plugins/", "/jaxlib/", "/nvidia/", "/trueattn/"}) {
    for (const std::string& library : libraries) {
      const size_t at = library.rfind(package);
      if (at != std::string::npos) add_once(roots, library.substr(0, at));
    }
  }
  return roots;
}

void add_from_folder(std::vector<std::string>& candidates, const fs::path& folder) {
  for (const char* name : kLibraryNames) {
    std::error_code error;
    if (fs::exists(folder / name, error)) add_once(candidates, folder / name);
  }
}

void add_from_toolkit(std::vector<std::string>& candidates, const fs::path& root) {
  if (root.empty()) return;
  add_from_folder(candidates, root / "lib64");
  add_from_folder(candidates, root / "lib");
}

// Empty if there is none.
std::string objection_to(const Nvrtc& nvrtc, int driver_version, int architecture) {
  if (nvrtc.version() < kOldestNvrtc) return "is older than " + cuda_version_text(kOldestNvrtc);
  // A driver runs the binaries of any compiler of its own major version, or of an older one.
  if (nvrtc.version() / 1000 > driver_version / 1000) {
    return "is too new for the driver, which supports CUDA " + cuda_version_text(driver_version);
  }
  if (nvrtc.target_for(architecture) == 0) return concat("is too old for sm_", architecture);
  return "";
}

}  // namespace

std::vector<std::string> loaded_libraries() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* list) noexcept {
        try {
          static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
          return 0;
        } catch (const std::bad_alloc&) {
          return 1;
        }
      },
      &paths);
  return paths;
}

std::vector<std::string> nvrtc_candidates(const std::vector<std::string>& loaded) {
  const std::string chosen(environment("TRUEATTN_NVRTC"));
  if (!chosen.empty()) return {chosen};

  std::vector<std::string> candidates;
  for (const char* prefix : {"libnvrtc.so", "libcudart.so", "libcublas.so"}) {
    for (const fs::path library : loaded) {
      if (library.filename().string().starts_with(prefix)) {
        add_from_folder(candidates, library.parent_path());
      }
    }
  }
  for (const fs::path root : package_roots(loaded)) {
    add_from_folder(candidates, root / "nvidia/cu13/lib");
    add_from_folder(candidates, root / "nvidia/cuda_nvrtc/lib");
  }
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"}) {
    add_from_toolkit(candidates, environment(variable));
  }
  // A bare name is looked up in LD_LIBRARY_PATH and the system's folders.
  candidates.insert(candidates.end(), kLibraryNames.begin(), kLibraryNames.end());
  add_from_toolkit(candidates, "/usr/local/cuda");
  add_from_toolkit(candidates, "/opt/cuda");
  return candidates;
}

bool may_miscompile(int nvrtc_version, int architecture) {
  return architecture >= 100 && nvrtc_version <= 13020;
}

Nvrtc choose_nvrtc(const std::vector<std::string>& candidates, int driver_version,
                   int architecture) {
  std::string findings;
  std::optional<Nvrtc> newest;
  for (const std::string& candidate : candidates) {
    try {
      Nvrtc nvrtc(candidate);
      const std::string objection = objection_to(nvrtc, driver_version, architecture);
      if (!objection.empty()) {
        findings += concat("\n  ", nvrtc.path(), ": NVRTC ", cuda_version_text(nvrtc.version()),
                           " ", objection);
      } else if (!may_miscompile(nvrtc.version(), architecture)) {
        return nvrtc;
      } else if (!newest || nvrtc.version() > newest->version()) {
        newest = nvrtc;
      }
    } catch (const Error& error) {
      findings += concat("\n  ", error.what());
    }
  }
  if (newest) return *newest;
  fail(TRUEATTN_UNAVAILABLE, "found no NVRTC that can compile kernels for this sm_", architecture,
       " GPU. Run `pip install --upgrade ",
       driver_version >= 13000 ? "'nvidia-cuda-nvrtc>=13,<14'" : "nvidia-cuda-nvrtc-cu12",
       "`, or set CUDA_HOME to a CUDA toolkit, or TRUEATTN_NVRTC to the library's path. Tried:",
       findings);
}

}  // namespace trueattn::cuda
