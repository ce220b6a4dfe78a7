// Runs the layers' tests on a GPU, emulated or real.
#include <gtest/gtest.h>

#include <cmath>

#include "support/cuda_device.h"
#include "support/layer_reference.h"

namespace trueattn::testing {

void for_each_machine(const std::function<void(const Runner&, const Runner&)>& visit) {
  const auto with_schedule = [](u64 schedule) -> Runner {
    return [schedule](const LayerCase& layer) {
      emulator::controls().schedule = emulator::Schedule::numbered(schedule);
      CudaDevice device;
      return run(layer, device);
    };
  };
  visit(with_schedule(0), with_schedule(7));
}

// Each type costs the emulator its own compiles, so it takes one of each width of sums.
std::vector<DType> main_types() {
  if (emulated()) return {DType::kBFloat16, DType::kFloat64};
  return {kAllTypes.begin(), kAllTypes.end()};
}

namespace {

TEST(CrossEntropy, AnIndexThatIsNoClassGivesNanInItsRowAlone) {
  LayerCase layer =
      cross_entropy_case({DType::kBFloat16, {3, 5}}, 2, DType::kInt64, TRUEATTN_REDUCE_NONE);
  layer.arrays["indices"] = array_of(DType::kInt64, {3}, {1 << 30, 2, -1});
  CudaDevice device;
  const Arrays results = run(layer, device);
  for (const int64_t row : {0, 1, 2}) {
    EXPECT_EQ(std::isnan(results.at("loss").get({row})), row != 1);
    EXPECT_EQ(std::isnan(results.at("d_logits").get({row, 3})), row != 1);
  }
}

}  // namespace
}  // namespace trueattn::testing
