// What the stand-in for NVRTC hands to the stand-in for the driver in place of a cubin: the source,
// as strings that each end in a zero.
#pragma once

#include <string>
#include <string_view>

#include "cuda/runtime/program.h"

namespace trueattn::emulator {

struct Image {
  static constexpr std::string_view kMagic = "emulated cubin";

  int architecture = 0;
  cuda::Program program;

  std::string write() const {
    std::string bytes;
    const auto add = [&](std::string_view part) { bytes.append(part).append(1, '\0'); };
    add(kMagic);
    add(std::to_string(architecture));
    add(program.source);
    for (const auto& [name, text] : program.headers) {
      add(name);
      add(text);
    }
    add("");
    return bytes;
  }

  // `bytes` must start with kMagic.
  static Image read(const char* bytes) {
    const auto next = [&] {
      std::string part = bytes;
      bytes += part.size() + 1;
      return part;
    };
    next();
    Image image{std::stoi(next()), {next(), {}}};
    for (std::string name = next(); !name.empty(); name = next())
      image.program.headers[name] = next();
    return image;
  }
};

}  // namespace trueattn::emulator
