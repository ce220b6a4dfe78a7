// Overrides of the plans' choices, for tuning on a GPU with no build:
//
//     TRUEATTN_CUDA_TILES=hopper_forward.queries=128,hopper_forward.keys=64,interleaved=11
//
// They only select among shapes that the kernels support, so results stay right, with other bits.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>
#include <utility>

namespace trueattn::cuda {

// The value given for `name`. Throws if any item has an unknown name or a value out of its range.
std::optional<int> tuned(std::string_view name);

// The overrides that start with one kernel's name.
class TileOverrides {
 public:
  explicit TileOverrides(const char* kernel);

  bool exist() const { return exist_; }
  std::optional<int> of(std::string_view field) const;

  // Whether a shape with these fields has every value that was asked for.
  bool admit(std::initializer_list<std::pair<std::string_view, int>> fields) const;

  // For a plan that found no shape: throws if overrides exist, which must not be ignored.
  void fail_if_any() const;

 private:
  const char* kernel_;
  bool exist_ = false;
};

}  // namespace trueattn::cuda
