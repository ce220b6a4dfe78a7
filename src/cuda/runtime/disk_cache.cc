#include "cuda/runtime/disk_cache.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <fstream>
#include <sstream>

#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kHashDigits = 32;

// An entry is the value followed by this, which also catches an entry under another's name.
std::string checksum(const std::string& name, std::string_view value) {
  return content_hash(name + content_hash(value));
}

std::string entry_name(std::string_view key) { return content_hash(key) + ".cubin"; }

}  // namespace

// FNV-1a of 128 bits.
std::string content_hash(std::string_view bytes) {
  using Wide = __uint128_t;
  constexpr Wide kPrime = (Wide{1} << 88) + 0x13b;
  Wide hash = Wide{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * kPrime;
  std::string digits(kHashDigits, '0');
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, hash >>= 4) {
    *digit = "0123456789abcdef"[static_cast<int>(hash & 15)];
  }
  return digits;
}

std::string read_file(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

fs::path default_cache_folder() {
  if (const fs::path chosen = environment("TRUEATTN_CACHE_DIR"); !chosen.empty()) return chosen;
  if (const fs::path caches = environment("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "trueattn";
  }
  const fs::path home = environment("HOME");
  return home.is_absolute() ? home / ".cache/trueattn" : fs::path();
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string name = entry_name(key);
  const std::string entry = read_file(folder_ / name);
  if (entry.size() < kHashDigits) return std::nullopt;
  std::string value = entry.substr(0, entry.size() - kHashDigits);
  if (!entry.ends_with(checksum(name, value))) return std::nullopt;
  return value;
}

void DiskCache::store(std::string_view key, std::string_view value) const {
  if (folder_.empty()) return;
  std::error_code error;
  fs::create_directories(folder_, error);
  const std::string name = entry_name(key);
  std::string temporary = folder_ / (name + ".XXXXXX");
  const int file = mkostemp(temporary.data(), O_CLOEXEC);
  if (file < 0) return;
  const std::string entry = std::string(value) + checksum(name, value);
  const bool whole = write(file, entry.data(), entry.size()) == static_cast<ssize_t>(entry.size());
  // A cache that is filled when an image is built must serve whichever user runs it.
  fs::permissions(temporary, fs::perms::group_read | fs::perms::others_read, fs::perm_options::add,
                  error);
  if (close(file) == 0 && whole) fs::rename(temporary, folder_ / name, error);
  fs::remove(temporary, error);
}

}  // namespace trueattn::cuda
