// Compiled kernels on disk. A cache that is missing, damaged or read-only only costs a compile.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace trueattn::cuda {

// 32 hexadecimal digits. It tells accidents apart, not attacks: the cache's folder is trusted.
std::string content_hash(std::string_view bytes);

// Empty if it cannot be read.
std::string read_file(const std::filesystem::path& path);

// TRUEATTN_CACHE_DIR, or else trueattn in XDG_CACHE_HOME or ~/.cache. Empty if there is no home.
std::filesystem::path default_cache_folder();

class DiskCache {
 public:
  // With an empty folder it keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  std::optional<std::string> find(std::string_view key) const;

  // Other processes see the whole entry or none of it.
  void store(std::string_view key, std::string_view value) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace trueattn::cuda
