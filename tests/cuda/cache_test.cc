// The disk cache and its keys.
#include <gmock/gmock.h>

#include <fstream>
#include <set>
#include <thread>

#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/kernel.h"
#include "cuda/runtime/nvrtc.h"
#include "support/cuda_device.h"
#include "support/scoped_variable.h"
#include "support/temporary_folder.h"

namespace trueattn::testing {
namespace {

namespace fs = std::filesystem;
using namespace std::string_literals;

std::vector<fs::path> files_in(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

TEST(DiskCache, HashIsFnv1a) {
  EXPECT_EQ(cuda::content_hash("a"), "d228cb696f1a8caf78912b704e4a8964");
}

TEST(DiskCache, ReturnsWhatWasStored) {
  const TemporaryFolder folder;
  const cuda::DiskCache cache(folder.path() / "not/there/yet");
  EXPECT_EQ(cache.find("key"), std::nullopt);
  cache.store("key", "binary\0value"s);
  EXPECT_EQ(cache.find("key"), "binary\0value"s);
  EXPECT_EQ(cache.find("other key"), std::nullopt);
  EXPECT_EQ(files_in(folder.path() / "not/there/yet").size(), 1);
}

TEST(DiskCache, IgnoresAndReplacesDamagedEntries) {
  const TemporaryFolder folder;
  const cuda::DiskCache cache(folder.path());
  cache.store("other key", "other value");
  const fs::path other = files_in(folder.path())[0];
  const std::string misplaced = cuda::read_file(other);
  fs::remove(other);
  cache.store("key", "value");
  const fs::path entry = files_in(folder.path())[0];
  const std::string good = cuda::read_file(entry);
  for (const std::string& damaged : {""s, good.substr(0, good.size() - 1), "V" + good.substr(1),
                                     good + "\n", std::string(good.size(), '\0'), misplaced}) {
    std::ofstream(entry) << damaged;
    EXPECT_EQ(cache.find("key"), std::nullopt);
    cache.store("key", "value");
    EXPECT_EQ(cache.find("key"), "value");
  }
  fs::remove(entry);
  fs::create_directory(entry);
  cache.store("key", "value");
  EXPECT_EQ(cache.find("key"), std::nullopt);
  EXPECT_EQ(files_in(folder.path()).size(), 1);
}

TEST(DiskCache, KeepsNothingWhereItCannotWrite) {
  for (const char* folder : {"", "/dev/null"}) {
    const cuda::DiskCache cache(folder);
    cache.store("key", "value");
    EXPECT_EQ(cache.find("key"), std::nullopt);
  }
}

TEST(DiskCache, ReadersNeverSeeAHalfWrittenEntry) {
  const TemporaryFolder folder;
  const cuda::DiskCache cache(folder.path());
  const std::string value(100000, 'x');
  const auto write_and_read = [&] {
    for (int round = 0; round < 30; ++round) {
      cache.store("key", value);
      EXPECT_TRUE(cache.find("key") == value);
    }
  };
  const std::jthread first(write_and_read);
  const std::jthread second(write_and_read);
}

TEST(DiskCache, FolderFollowsTheEnvironment) {
  const ScopedVariable chosen("TRUEATTN_CACHE_DIR", "/chosen");
  const ScopedVariable caches("XDG_CACHE_HOME", "/caches");
  const ScopedVariable home("HOME", "/home/ada");
  EXPECT_EQ(cuda::default_cache_folder(), "/chosen");
  const ScopedVariable not_chosen("TRUEATTN_CACHE_DIR", "");
  EXPECT_EQ(cuda::default_cache_folder(), "/caches/trueattn");
  const ScopedVariable relative("XDG_CACHE_HOME", "caches");
  EXPECT_EQ(cuda::default_cache_folder(), "/home/ada/.cache/trueattn");
  const ScopedVariable no_home("HOME", nullptr);
  EXPECT_EQ(cuda::default_cache_folder(), "");
}

TEST(CacheKey, HoldsTheCompilerTheTargetAndJustTheHeadersThatAreReached) {
  const auto key = [](const char* source, const char* reached, const char* other,
                      int architecture) {
    const std::vector<cuda::EmbeddedFile> files = {
        {"a.h", "#include \"b.h\"\n#include \"a.h\""}, {"b.h", reached}, {"c.h", other}};
    const cuda::Nvrtc nvrtc(TRUEATTN_STAND_IN);
    return nvrtc.cache_key(cuda::with_headers("#include \"a.h\"\n"s + source, files),
                           nvrtc.options(architecture));
  };
  const std::string first = key("", "b", "c", 80);
  EXPECT_EQ(key("", "b", "changed", 80), first);
  EXPECT_NE(key("changed", "b", "c", 80), first);
  EXPECT_NE(key("", "changed", "c", 80), first);
  EXPECT_NE(key("", "b", "c", 86), first);
  emulator::controls().nvrtc_version = 13010;
  EXPECT_NE(key("", "b", "c", 80), first);
}

TEST(CacheKey, DiffersBetweenVariants) {
  using cuda::Kernel;
  const std::vector<Kernel> kernels = {
      Kernel("a.cuh", "a", 32),
      Kernel("b.cuh", "a", 32),
      Kernel("a.cuh", "b", 32),
      Kernel("a.cuh", "a", 64),
      Kernel("a.cuh", "a", 32, 2),
      Kernel("a.cuh", "a", 32).set({{"kA", 0}}),
      Kernel("a.cuh", "a", 32).set({{"kA", 65536}}),
      Kernel("a.cuh", "a", 32).set({{"kB", true}}),
      Kernel("a.cuh", "a", 32).set({{"kB", true}}).set({{"kC", DType::kFloat16}})};
  std::set<std::string> keys;
  std::set<std::string> sources;
  for (const Kernel& kernel : kernels) {
    std::string key;
    kernel.append_key(key);
    keys.insert(key);
    sources.insert(kernel.source(8));
  }
  EXPECT_EQ(keys.size(), kernels.size());
  EXPECT_EQ(sources.size(), kernels.size());
}

}  // namespace
}  // namespace trueattn::testing
