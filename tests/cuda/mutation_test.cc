// Breaks the real kernels' source in one place at a time, and expects the emulator to notice.
#include <gmock/gmock.h>

#include <algorithm>
#include <stdexcept>

#include "support/cuda_device.h"

namespace trueattn::testing {
namespace {

// In the header whose name ends in `file`, the first `from` after `context` becomes `to`.
struct Mutation {
  const char* name;
  const char* kernel;
  const char* file;
  const char* context;
  const char* from;
  const char* to;
  const char* report;
};

const std::vector<Mutation> kMutations = {
    {"BarrierAfterCopies", "portable_forward", "shared_tile.cuh", "void finish_copies",
     "ptx::sync_block();", "", "shared memory"},
    {"BarrierBetweenProducts", "portable_backward", "portable/backward.cuh",
     "differentiate_scores(step);", "ptx::sync_block();", "", "race in"},
    {"BarrierBeforeTheLastHandOver", "portable_backward", "portable/backward.cuh",
     "previous = step;", "finish_copies();", "", "race in global memory"},
    {"WaitForCopies", "portable_forward", "shared_tile.cuh", "void finish_copies",
     "ptx::wait_for_copies<0>();", "", "has not been waited for"},
    {"WaitForTheTurn", "portable_backward", "ordered_sums.cuh", "void semaphore_wait", "!= turn",
     "< 0", "race in global memory"},
    {"Ticket", "portable_backward", "ordered_sums.cuh", "int draw_ticket", "return ticket;",
     "return ptx::block_count() - 1 - ptx::block_index();", "deadlock"},
    {"ReadOfOneRowTooMany", "portable_forward", "shared_tile.cuh", "void copy(", "row < from.rows",
     "row <= from.rows", "global access is out of bounds"},
    {"WriteOfOneRowTooMany", "portable_backward", "ordered_sums.cuh", "void store_key_gradient",
     "return key <", "return key <=", "global access is out of bounds"},
    {"FenceAfterReadsOfTheBias", "hopper_forward", "hopper/forward.cuh", "void release_extras",
     "ptx::fence_async_shared();", "", "read with no proxy fence"},
    {"FenceAfterReadsOfTheStatistics", "hopper_backward", "hopper/backward.cuh", "void work(",
     "ptx::fence_async_shared();", "", "read with no proxy fence"},
};

void apply(const Mutation& mutation, cuda::Program& program) {
  if (program.source.find(mutation.kernel) == std::string::npos) return;
  const auto header = std::ranges::find_if(
      program.headers, [&](const auto& named) { return named.first.ends_with(mutation.file); });
  if (header == program.headers.end()) throw std::logic_error("the mutation's file is gone");
  std::string& text = header->second;
  const size_t at = text.find(mutation.from, text.find(mutation.context));
  if (at == std::string::npos) throw std::logic_error("the mutation no longer fits the source");
  text.replace(at, std::string(mutation.from).size(), mutation.to);
}

// The Hopper problem refills every stage, and stores no dS, whose own need of a fence would show.
std::string fault_in_a_step(bool hopper) {
  CudaDevice device(*gpu_with(hopper ? 90 : 80));
  Case problem = plain_case(DType::kBFloat16, {.q_len = hopper ? 520 : 130, .kv_len = 700});
  if (hopper) {
    problem.with("bias", {DType::kBFloat16, {520, 700}});
    problem.gradients.erase("d_q");
    problem.gradients.erase("d_bias");
  }
  try {
    run(problem, device);
    return "no fault";
  } catch (const std::exception& error) {
    return error.what();
  }
}

TEST(Unchanged, KernelsHaveNoFault) {
  for (const bool hopper : {false, true}) EXPECT_EQ(fault_in_a_step(hopper), "no fault");
}

class EmulatorCatches : public ::testing::TestWithParam<size_t> {};

TEST_P(EmulatorCatches, Mutation) {
  const Mutation& mutation = kMutations[GetParam()];
  emulator::controls().edit = [&](cuda::Program& program) { apply(mutation, program); };
  const bool hopper = std::string_view(mutation.kernel).starts_with("hopper");
  EXPECT_THAT(fault_in_a_step(hopper), ::testing::HasSubstr(mutation.report));
}

INSTANTIATE_TEST_SUITE_P(All, EmulatorCatches, ::testing::Range<size_t>(0, kMutations.size()),
                         [](const auto& info) { return kMutations[info.param].name; });

}  // namespace
}  // namespace trueattn::testing
