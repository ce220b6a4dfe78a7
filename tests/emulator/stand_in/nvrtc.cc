// Stands in for libnvrtc. It only packs the source: the host compiler runs at the first launch.
#include <algorithm>
#include <clocale>

#include "control.h"
#include "stand_in/image.h"

namespace trueattn::emulator {
namespace {

constexpr std::array kArchitectures = {75, 80, 86, 87, 89, 90, 100, 101, 120};

Image& image_of(void* program) { return *static_cast<Image*>(program); }

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int nvrtcVersion(int* major, int* minor) {
  if (std::deque<int>& next = controls().next_nvrtc_versions; !next.empty()) {
    controls().nvrtc_version = next.front();
    next.pop_front();
  }
  *major = controls().nvrtc_version / 1000;
  *minor = controls().nvrtc_version % 1000 / 10;
  return 0;
}

const char* nvrtcGetErrorString(int /*result*/) { return "NVRTC_ERROR_INVALID_OPTION"; }

int nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchitectures.size();
  return 0;
}

int nvrtcGetSupportedArchs(int* architectures) {
  std::copy(kArchitectures.begin(), kArchitectures.end(), architectures);
  return 0;
}

int nvrtcCreateProgram(void** program, const char* source, const char* /*name*/, int count,
                       const char* const* texts, const char* const* names) {
  auto* image = new Image{0, {source, {}}};
  for (int i = 0; i < count; ++i) image->program.headers[names[i]] = texts[i];
  *program = image;
  return 0;
}

int nvrtcDestroyProgram(void** program) {
  delete static_cast<Image*>(*program);
  return 0;
}

int nvrtcCompileProgram(void* program, int count, const char* const* options) {
  constexpr std::string_view kTarget = "--gpu-architecture=sm_";
  for (const std::string_view option : std::span(options, count)) {
    if (!option.starts_with(kTarget)) continue;
    image_of(program).architecture = std::stoi(std::string(option.substr(kTarget.size())));
  }
  if (controls().nvrtc_version < 12060) {
    static const auto kPlainLocale = newlocale(LC_ALL_MASK, "C", nullptr);
    uselocale(kPlainLocale);
  }
  count_compile();
  return 0;
}

int nvrtcGetProgramLogSize(void* /*program*/, size_t* size) {
  *size = 1;
  return 0;
}

int nvrtcGetProgramLog(void* /*program*/, char* log) {
  *log = '\0';
  return 0;
}

int nvrtcGetCUBINSize(void* program, size_t* size) {
  *size = image_of(program).write().size();
  return 0;
}

int nvrtcGetCUBIN(void* program, char* cubin) {
  const std::string bytes = image_of(program).write();
  std::copy(bytes.begin(), bytes.end(), cubin);
  return 0;
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace trueattn::emulator
