#include "cuda/runtime/kernel.h"

#include <cstdio>

#include "base/error.h"
#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

std::string declaration(const Setting& setting) {
  switch (setting.kind) {
    case Setting::Kind::kBool:
      return concat("bool ", setting.name, " = ", setting.value != 0 ? "true" : "false");
    case Setting::Kind::kDType:
      return concat("DType ", setting.name, " = DType{", setting.value, "}");
    default:
      return concat("int ", setting.name, " = ", std::to_string(setting.value));
  }
}

}  // namespace

void Kernel::append_key(std::string& key) const {
  const auto add = [&](const char* name, int value) {
    key.append(name).append(1, '\0').append(reinterpret_cast<const char*>(&value), sizeof(value));
  };
  add(file_, threads_);
  add(entry_, resident_blocks_);
  for (const Setting& setting : settings()) add(setting.name, setting.value);
  key.append(members_);
}

std::string Kernel::source(size_t parameter_bytes) const {
  std::ostringstream text;
  text.imbue(std::locale::classic());  // The program's own may group digits.
  text << "#include \"" << file_ << "\"\n"
       << "namespace trueattn::cuda::variant {\n"
       << "struct Settings {\n"
       << "  static constexpr int kThreads = " << threads_ << ";\n";
  for (const Setting& setting : settings()) {
    text << "  static constexpr " << declaration(setting) << ";\n";
  }
  text << members_ << "};\n"
       << "using Parameters = decltype(parameters_of(&" << entry_ << "<Settings>));\n"
       << "static_assert(sizeof(Parameters) == " << parameter_bytes
       << ", \"the host passes another struct\");\n"
       << "extern \"C\" __global__ void __launch_bounds__(" << threads_ << ", " << resident_blocks_
       << ")\n"
       << symbol() << "(const Parameters __grid_constant__ parameters) {\n"
       << "  " << entry_ << "<Settings>(parameters);\n"
       << "}\n}\n";
  return text.str();
}

void log_kernel(const char* action, const Kernel& kernel) {
  if (!is_switched_on("TRUEATTN_CUDA_LOG")) return;
  std::string line = concat("trueattn: ", action, " ", kernel.entry());
  for (const Setting& setting : kernel.settings()) {
    if (setting.kind != Setting::Kind::kBool) {
      line += concat(" ", setting.name, "=", setting.value);
    } else if (setting.value != 0) {
      line += concat(" ", setting.name);
    }
  }
  std::fprintf(stderr, "%s\n", line.c_str());
}

}  // namespace trueattn::cuda
