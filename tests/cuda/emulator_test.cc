// The faults that the emulator must report.
#include <gmock/gmock.h>

#include "base/error.h"
#include "support/kernel_body.h"

namespace trueattn::testing {
namespace {

using ::testing::HasSubstr;

struct Fault {
  const char* name;
  const char* code;
  const char* report;
};

// Two warps in each of nine blocks, with 1024 bytes of shared memory and 256 bytes of `out`.
const std::vector<Fault> kFaults = {
    {"ReadWithoutBarrier",
     "store_shared(shared + 4 * t, t); load_shared<int>(shared + 4 * (t % 32));",
     "no barrier orders"},
    {"WriteAfterReadWithoutBarrier",
     "load_shared<int>(shared); if (t == 40) store_shared(shared, u8{1});", "no barrier orders"},
    {"LanesWithoutSyncWarp",
     "store_shared(shared + 16 * t, t); shuffle(t, 0); load_shared<int>(shared + 16 * (t ^ 1));",
     "no barrier orders"},
    {"MatrixLoadWithoutBarrier",
     "store_shared(shared + 16 * t, t); sync_warp(); u32 m[4];"
     "load_matrices(m, shared + 16 * (t ^ 32));",
     "no barrier orders"},
    {"CopyNotWaitedFor",
     "copy_async<4>(shared + 4 * t, in); commit_copies(); wait_for_copies<1>(); sync_block();"
     "load_shared<int>(shared + 4 * t);",
     "has not been waited for"},
    {"CopyNotCommitted",
     "copy_async<4>(shared + 4 * t, in); wait_for_copies<0>(); load_shared<int>(shared + 4 * t);",
     "has not been waited for"},
    {"BarrierBeforeTheWait",
     "copy_async<4>(shared + 4 * t, in); commit_copies(); sync_block(); wait_for_copies<0>();"
     "load_shared<int>(shared + 4 * (t ^ 32));",
     "shared memory"},
    {"ExitWithCopies", "copy_async<4>(shared + 4 * t, in);", "exits before"},
    {"SharedOverrun", "load_shared<u16>(shared + 1024);", "2 bytes at offset 1024 of 1024"},
    {"SharedUnderrun", "load_shared<u16>(shared - 2);", "at offset -2"},
    {"SharedMisaligned", "load_shared<u64>(shared + 4);", "not aligned to 8"},
    {"GlobalOverrun", "load_global<int>(out + t + 1);", "at offset 256 of an allocation of 256"},
    {"GlobalMisaligned", "load_global<u64>(out + 1);", "not aligned to 8"},
    {"CopyOverrun", "copy_async<16>(shared + 16 * t, in, 8);", "of an allocation of 4"},
    {"TwoBlocksWriteOnePlace", "store_global(out + t, t);", "race in global memory"},
    {"AdditionsInFreeOrder", "if (t == 0) store_global(out, load_from_l2<u32>(out) + 1);",
     "race in global memory"},
    {"ReleaseWithoutBarrier",
     "int* flag = reinterpret_cast<int*>(out); if (block_index() > 1) return;"
     "if (block_index() == 0) { if (t == 1) store_global(out + 1, 5);"
     "  if (t == 32) store_release(flag, 1); }"
     "else if (t == 0) { while (load_acquire(flag) == 0) {} load_global<int>(out + 1); }",
     "after the write by thread 1 of block 0"},
    {"AcquireWithoutBarrier",
     "int* flag = reinterpret_cast<int*>(out);"
     "if (block_index() == 0 && t == 0) { store_global(out + 1, 5); store_release(flag, 1); }"
     "if (block_index() == 8 && t == 0) while (load_acquire(flag) == 0) {}"
     "if (block_index() == 8 && t == 32) load_global<int>(out + 1);",
     "race in global memory"},
    {"RelaxedAtomicWithoutFence",
     "if (t != 0) return; store_global(out + 1 + block_index(), 5);"
     "if (fetch_add(reinterpret_cast<int*>(out), 1) == 8) load_global<int>(out + 1);",
     "race in global memory"},
    {"ReadOnlyLoadOfWhatWasWritten",
     "if (block_index() == 0) { store_global(out + t, t); load_read_only<int>(out + t); }",
     "read-only load"},
    {"PlainReadOverrun", "out[t] = out[t + 1];", "outside every allocation"},
    {"PlainWriteUnderrun", "out[t - 1] = 0;", "wrote out of bounds"},
    {"PlainMisaligned", "*reinterpret_cast<u64*>(out + 1) = 0;", "undefined behaviour"},
    {"RegisterArrayOverrun", "u32 r[4] = {}; r[t] = 1; out[t] = r[0];", "undefined behaviour"},
    {"OffsetOverflow", "out[t] = t * 0x4000000;", "undefined behaviour"},
    {"DivisionByZero", "out[t] = 7 / t;", "division by zero"},
    {"BarrierNotReached", "if (t < 32) sync_barrier(1, 64); else sync_block();",
     "waiting for a barrier"},
    {"BarrierArrivedAtTwice", "if (t < 32) { arrive_at_barrier(1, 64); arrive_at_barrier(1, 64); }",
     "arrives twice"},
    {"DivergentLanes", "if (t % 2 == 0) ballot(true); else shuffle(t, 0);", "diverge"},
    {"ShuffleAfterExit", "if (t != 3) shuffle(t, 0);", "lanes of its warp have exited"},
    {"WaitForABlockThatHasNotStarted",
     "int* flag = reinterpret_cast<int*>(out); if (block_index() == 8) store_release(flag, 1);"
     "while (warp_any(load_acquire(flag) == 0)) {}",
     "deadlock, with 5 blocks not yet started"},
    {"InstructionOfALaterArchitecture", "u32 m[4] = {}; store_matrices(shared + 16 * t, m);",
     "needs sm_90"},
};

// One kernel holds them all, so that there is one compile.
std::string report_of(size_t fault) {
  std::string body = "switch (in[0]) {";
  for (size_t i = 0; i < kFaults.size(); ++i) {
    body += concat("\ncase ", i, ": {", kFaults[i].code, "} break;");
  }
  try {
    run_body(body + "}", {static_cast<u32>(fault)}, 64, {9, 64, 1024});
    return "no fault";
  } catch (const Error& error) {
    return error.what();
  }
}

class EmulatorReports : public ::testing::TestWithParam<size_t> {};

TEST_P(EmulatorReports, Fault) {
  EXPECT_THAT(report_of(GetParam()), HasSubstr(kFaults[GetParam()].report));
}

INSTANTIATE_TEST_SUITE_P(All, EmulatorReports, ::testing::Range<size_t>(0, kFaults.size()),
                         [](const auto& info) { return kFaults[info.param].name; });

TEST(Emulator, RunsACorrectKernelAfterAFault) {
  EXPECT_NE(report_of(4), "no fault");
  EXPECT_EQ(report_of(kFaults.size()), "no fault");
}

TEST(Emulator, NamesTheThreadAndTheSourceLine) {
  EXPECT_THAT(report_of(1), ::testing::AllOf(HasSubstr("thread 40 of block (0, 0, 0)"),
                                             HasSubstr("test.cuh:11")));
}

TEST(Emulator, PoisonsSharedMemoryAndRegisters) {
  const auto out = run_body(R"(
      float unset;
      out[0] = load_shared<u32>(shared);
      out[1] = unset < -1e38F || unset != unset;
      sync_block();
      if (t == 0) store_shared(shared, 0);)",
                            {}, 2, {9, 32, 4});
  EXPECT_EQ(out, std::vector<u32>({0xffffffff, 1}));
}

TEST(Emulator, SchedulesChangeTheOrderOfBlocksWarpsAndLanes) {
  const std::vector<u32> last_to_write = {1063, 63, 1031, 31, 1032, 32, 1000, 0};
  for (u64 schedule = 0; schedule < 8; ++schedule) {
    emulator::controls().schedule = emulator::Schedule::numbered(schedule);
    EXPECT_EQ(run_body("*out = 1000 * block_index() + t;", {}, 1, {2, 64, 0})[0],
              last_to_write[schedule]);
  }
}

}  // namespace
}  // namespace trueattn::testing
