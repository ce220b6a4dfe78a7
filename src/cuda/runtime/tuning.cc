#include "cuda/runtime/tuning.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/error.h"
#include "cuda/runtime/environment.h"

namespace trueattn::cuda {
namespace {

constexpr const char* kVariable = "TRUEATTN_CUDA_TILES";

struct Knob {
  std::string_view name;
  int least, most, step;
};

constexpr std::array<Knob, 15> kKnobs = {{{"hopper_forward.queries", 128, 192, 64},
                                          {"hopper_forward.keys", 64, 128, 64},
                                          {"hopper_forward.stages", 1, 2, 1},
                                          {"hopper_forward.own_stages", 1, 2, 1},
                                          {"hopper_backward.queries", 64, 128, 64},
                                          {"hopper_backward.stages", 1, 3, 1},
                                          {"hopper_backward.own_stages", 1, 2, 1},
                                          {"portable_forward.queries", 64, 128, 64},
                                          {"portable_forward.keys", 32, 128, 32},
                                          {"portable_forward.warps", 4, 8, 4},
                                          {"portable_backward.queries", 32, 128, 32},
                                          {"portable_backward.keys", 32, 128, 32},
                                          {"portable_backward.warps", 4, 8, 4},
                                          {"portable_backward.stages", 1, 2, 1},
                                          {"interleaved", 1, 4096, 1}}};

const Knob& knob_named(std::string_view name) {
  const auto* knob = std::ranges::find(kKnobs, name, &Knob::name);
  if (knob != kKnobs.end()) return *knob;
  std::string names;
  for (const Knob& known : kKnobs) names += concat(names.empty() ? "" : ", ", known.name);
  fail_value(kVariable, " names \"", name, "\"; expected one of ", names);
}

int value_for(const Knob& knob, std::string_view text) {
  int value = 0;
  const char* const end = text.data() + text.size();
  if (std::from_chars(text.data(), end, value).ptr != end || value < knob.least ||
      value > knob.most || value % knob.step != 0) {
    fail_value(kVariable, " gives ", knob.name, " the value \"", text, "\"; expected ", knob.least,
               " to ", knob.most, " in steps of ", knob.step);
  }
  return value;
}

// Calls visit(name, value) for each item.
template <class Visit>
void for_each_override(Visit visit) {
  std::string_view rest = environment(kVariable);
  while (!rest.empty()) {
    const std::string_view item = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(item.size() + 1, rest.size()));
    const Knob& knob = knob_named(item.substr(0, item.find('=')));
    visit(knob.name, value_for(knob, item.substr(std::min(knob.name.size() + 1, item.size()))));
  }
}

}  // namespace

std::optional<int> tuned(std::string_view name) {
  std::optional<int> found;
  for_each_override([&](std::string_view given, int value) {
    if (given == name) found = value;
  });
  return found;
}

TileOverrides::TileOverrides(const char* kernel) : kernel_(kernel) {
  for_each_override([&](std::string_view name, int) { exist_ |= name.starts_with(kernel); });
}

std::optional<int> TileOverrides::of(std::string_view field) const {
  return exist_ ? tuned(concat(kernel_, ".", field)) : std::nullopt;
}

bool TileOverrides::admit(std::initializer_list<std::pair<std::string_view, int>> fields) const {
  return std::ranges::all_of(fields, [&](const auto& field) {
    return of(field.first).value_or(field.second) == field.second;
  });
}

void TileOverrides::fail_if_any() const {
  if (!exist_) return;
  fail_value(kVariable, " is ", environment(kVariable), "; expected a shape that ", kernel_,
             " has for this head size and these options, and that fits this GPU");
}

}  // namespace trueattn::cuda
