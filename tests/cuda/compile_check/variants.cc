#include "compile_check/variants.h"

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "base/error.h"
#include "support/cuda_device.h"

namespace trueattn::testing {
namespace {

// Hands out addresses with no memory behind them.
class DryDevice : public CudaDevice {
 public:
  using CudaDevice::CudaDevice;

  void* upload(const void* /*host*/, size_t /*bytes*/) override {
    return bits_as<void*>(next_ += u64{1} << 36);
  }
  void download(void* /*host*/, const void* /*device*/, size_t /*bytes*/) override {}

 private:
  u64 next_ = 0;
};

constexpr std::array kTypeNames = {"bf16", "f16", "f32", "f64", "i32", "i64", "u32", "u64", "bool"};

std::vector<std::string> settings_in(const std::string& source) {
  std::vector<std::string> settings;
  std::istringstream words(source);
  for (std::string word, type, name, equals, value; words >> word;) {
    if (word != "constexpr") continue;
    words >> type >> name >> equals >> value;
    value.pop_back();
    if (type == "DType") value = kTypeNames.at(std::stoi(value.substr(type.size() + 1)));
    settings.push_back(concat(name, "=", value));
  }
  return settings;
}

std::vector<std::string> traits_of(const Variant& variant) {
  std::vector<std::string> traits = {concat(variant.entry, " ", variant.architecture)};
  for (const std::string& setting : variant.settings) traits.push_back(variant.entry + setting);
  return traits;
}

}  // namespace

void collect(const Workload& workload, int device_id, std::vector<Variant>& variants) {
  DryDevice device(device_id);
  emulator::controls().dry_run = true;
  emulator::controls().on_launch = [&](const emulator::Launch& launch) {
    const auto known = std::find_if(variants.begin(), variants.end(), [&](const Variant& variant) {
      return variant.architecture == device.architecture() &&
             variant.program.source == launch.program->source;
    });
    if (known != variants.end()) return;
    variants.push_back({*launch.program, launch.symbol.substr(launch.symbol.find('_') + 1),
                        settings_in(launch.program->source), device.architecture(), launch.threads,
                        launch.shared_bytes, workload.name, workload.common,
                        workload.reference_cost});
  };
  try {
    workload.call(device);
  } catch (const std::exception& error) {
    throw std::runtime_error(concat("no plan for ", workload.name, " on sm_", device.architecture(),
                                    ": ", error.what()));
  }
  emulator::controls() = {};
}

void add_cover(const std::vector<Variant>& candidates, std::vector<Variant>& chosen) {
  std::set<std::string> covered;
  std::map<int, int> count_by_architecture;
  const auto note = [&](const Variant& variant) {
    for (const std::string& trait : traits_of(variant)) covered.insert(trait);
    ++count_by_architecture[variant.architecture];
  };
  std::for_each(chosen.begin(), chosen.end(), note);
  std::vector<std::vector<std::string>> traits(candidates.size());
  std::transform(candidates.begin(), candidates.end(), traits.begin(), traits_of);
  while (true) {
    // A tie goes to the architecture that has had the fewest.
    std::pair<int, int> best_gain = {0, 0};
    const Variant* best = nullptr;
    for (size_t i = 0; i < candidates.size(); ++i) {
      std::erase_if(traits[i], [&](const std::string& trait) { return covered.contains(trait); });
      const std::pair gain = {static_cast<int>(traits[i].size()),
                              -count_by_architecture[candidates[i].architecture]};
      if (gain <= best_gain) continue;
      best_gain = gain;
      best = &candidates[i];
    }
    if (best == nullptr) return;
    note(chosen.emplace_back(*best));
  }
}

}  // namespace trueattn::testing
