#include "host_compiler.h"

#include <dlfcn.h>

#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "cuda/runtime/disk_cache.h"
#include "cuda/runtime/environment.h"
#include "cuda/runtime/shared_library.h"
#include "shell.h"

namespace trueattn::emulator {
namespace {

namespace fs = std::filesystem;

// A __grid_constant__ parameter becomes a reference, so all threads share the one copy. What x86
// forgives and a GPU does not is made to trap, and variables start as garbage.
constexpr const char* kFlags =
    " -std=c++20 -O1 -g1 -march=x86-64-v3 -ffp-contract=off -fno-math-errno -fno-strict-aliasing"
    " -fno-omit-frame-pointer -fno-exceptions -fno-asynchronous-unwind-tables"
    " -ftrivial-auto-var-init=pattern -fsanitize=alignment,bounds,shift,signed-integer-overflow"
    " -fsanitize-undefined-trap-on-error -fPIC -fvisibility=hidden -shared -nostdlib -pipe -w"
    " '-D__global__=[[gnu::visibility(\"default\")]]' '-D__launch_bounds__(...)='"
    " '-D__grid_constant__=&' -I. kernel.cc -o kernel.so";

// By the names under which they are included.
std::map<std::string, std::string> read_emulator_headers() {
  const fs::path root = TRUEATTN_EMULATOR_SOURCES;
  std::map<std::string, std::string> headers;
  for (const fs::directory_entry& entry : fs::recursive_directory_iterator(root)) {
    const fs::path& path = entry.path();
    if (path.extension() != ".h" && path.extension() != ".cuh") continue;
    const std::string name = path.lexically_relative(root);
    headers[name.starts_with("ptx/") ? "cuda/kernels/" + name : name] = cuda::read_file(path);
  }
  return headers;
}

cuda::Program for_host(const cuda::Program& program, const std::string& symbol) {
  static const std::map<std::string, std::string> kOwnHeaders = read_emulator_headers();
  std::vector<cuda::EmbeddedFile> files;
  // Of two files with one name, the first is taken.
  for (const auto* headers : {&kOwnHeaders, &program.headers}) {
    for (const auto& [name, text] : *headers) files.push_back({name.c_str(), text.c_str()});
  }
  return cuda::with_headers(program.source +
                                "\nextern \"C\" __global__ unsigned long parameter_bytes() {\n"
                                "  using namespace trueattn::cuda;\n"
                                "  return sizeof(parameters_of(&variant::" +
                                symbol + "));\n}\n",
                            files);
}

void write_file(const fs::path& path, const std::string& text) {
  fs::create_directories(path.parent_path());
  std::ofstream(path) << text;
}

void compile(const cuda::Program& program, const fs::path& binary) {
  fs::create_directories(binary.parent_path());
  std::string folder_name = binary.string() + ".XXXXXX";
  if (mkdtemp(folder_name.data()) == nullptr)
    throw std::runtime_error("cannot make " + folder_name);
  const fs::path folder = folder_name;
  write_file(folder / "kernel.cc", program.source);
  for (const auto& [name, text] : program.headers) write_file(folder / name, text);
  const CommandResult result = run_command("cd " + shell_word(folder_name) + " && " +
                                           shell_word(TRUEATTN_HOST_COMPILER) + kFlags);
  if (result.succeeded) fs::rename(folder / "kernel.so", binary);
  fs::remove_all(folder);
  if (!result.succeeded) throw std::runtime_error("the host compiler failed:\n" + result.output);
}

// Kernels call into this library, which a driver's loader opens without sharing its symbols.
void share_symbols() {
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&share_symbols), &self);
  dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_GLOBAL);
}

}  // namespace

HostKernel::HostKernel(const cuda::Program& program, const std::string& symbol) {
  const cuda::Program host = for_host(program, symbol);
  std::string key = concat(TRUEATTN_HOST_COMPILER, kFlags, host.source);
  for (const auto& [name, text] : host.headers) key.append(name).append(text);
  const fs::path chosen = cuda::environment("TRUEATTN_EMULATOR_CACHE");
  path_ = fs::absolute(chosen.empty() ? TRUEATTN_EMULATOR_BINARIES : chosen) /
          (cuda::content_hash(key) + ".so");
  if (!fs::exists(path_)) compile(host, path_);

  share_symbols();
  const cuda::SharedLibrary library(path_);
  entry_ = library.symbol(symbol.c_str());
  size_t (*read_size)() = library.symbol("parameter_bytes");
  parameter_bytes_ = read_size();
}

std::string HostKernel::source_lines(const std::vector<void*>& callers) const {
  std::ostringstream offsets;
  for (void* caller : callers) {
    Dl_info info{};
    if (dladdr(caller, &info) == 0 || info.dli_fname != path_) continue;
    offsets << ' ' << std::hex
            << static_cast<char*>(caller) - 1 - static_cast<char*>(info.dli_fbase);
  }
  if (offsets.str().empty()) return "";
  std::istringstream lines(
      run_command("addr2line --inlines --basenames -e " + shell_word(path_) + offsets.str())
          .output);
  std::string result;
  for (std::string line; std::getline(lines, line);) {
    result += "\n    " + line.substr(0, line.find(" (discriminator"));
  }
  return result;
}

}  // namespace trueattn::emulator
