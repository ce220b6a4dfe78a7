// The name of one compiled variant of a kernel.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string>

#include "formulas/scalar.h"

namespace trueattn::cuda {

// Becomes `static constexpr <type> <name> = <value>;` in the kernel's Settings.
struct Setting {
  enum class Kind { kInt, kBool, kDType };

  Setting() = default;
  Setting(const char* name, int value) : name(name), value(value), kind(Kind::kInt) {}
  Setting(const char* name, bool value) : name(name), value(value ? 1 : 0), kind(Kind::kBool) {}
  Setting(const char* name, DType value)
      : name(name), value(static_cast<int>(value)), kind(Kind::kDType) {}

  const char* name = nullptr;
  int value = 0;
  Kind kind = Kind::kInt;
};

// `file` is an embedded header, such as "cuda/kernels/layers/pool.cuh". In trueattn::cuda it
// defines
//
//     template <class Settings>
//     TRUEATTN_DEVICE void entry(const Parameters& parameters);
//
// Parameters is plain data that the host compiles too. It is a __grid_constant__, so taking a
// member's address copies nothing. Settings always has kThreads. All strings must outlive this.
class Kernel {
 public:
  // `resident_blocks` on one multiprocessor limit the registers that a thread may use.
  Kernel(const char* file, const char* entry, int threads, int resident_blocks = 1)
      : file_(file), entry_(entry), threads_(threads), resident_blocks_(resident_blocks) {}

  Kernel& set(std::initializer_list<Setting> settings) {
    for (const Setting& setting : settings) settings_.at(count_++) = setting;
    return *this;
  }

  // Generated source, which becomes part of Settings.
  Kernel& define(const char* members) {
    members_ = members;
    return *this;
  }

  const char* file() const { return file_; }
  const char* entry() const { return entry_; }
  int threads() const { return threads_; }
  std::span<const Setting> settings() const { return {settings_.data(), count_}; }

  // Appends bytes that differ between any two variants. Cheap enough for every launch.
  void append_key(std::string& key) const;

  // The translation unit, whose one __global__ function is `symbol()`.
  std::string source(size_t parameter_bytes) const;
  std::string symbol() const { return std::string("trueattn_") + entry_; }

 private:
  const char* file_;
  const char* entry_;
  const char* members_ = "";
  int threads_;
  int resident_blocks_;
  std::array<Setting, 48> settings_;
  size_t count_ = 0;
};

// Under TRUEATTN_CUDA_LOG, writes "trueattn: <action> <entry> <settings>" to standard error.
void log_kernel(const char* action, const Kernel& kernel);

}  // namespace trueattn::cuda
