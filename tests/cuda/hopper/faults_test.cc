// The misuses of Hopper's instructions that the emulator must report.
#include <gmock/gmock.h>

#include "base/error.h"
#include "hopper/probe.h"

namespace trueattn::testing {
namespace {

struct Misuse {
  const char* code;
  const char* report;  // Null if the code is sound.
};

// Three warpgroups. `barrier` awaits one arrival; `tile` is fenced and has the descriptor `b`.
constexpr const char* kSetUp = R"(
    const u32 tile = shared, barrier = shared + 4096;
    const u64 b = tile / 16 | 1 << 16 | u64{64} << 32 | u64{1} << 62;
    float d[4][4];
    u32 a[4] = {};
    if (t == 0) mbarrier_init(barrier, 1);
    if (t < 256) store_shared(tile + 16 * t, Packed<u32, 4>{});
    fence_async_shared();
    sync_block();
    const auto load = [&](int announced) {
      mbarrier_arrive_expecting(barrier, announced);
      tma_load(tile, p.from, 0, 0, 0, 0, barrier);
    };
    const auto multiply = [&] {
      wgmma_fence();
      wgmma<kHalf, 32, false, false>(d, a, b);
      wgmma_commit();
    };
    const auto finish = [&] { wgmma_wait<0>(); };)";

const std::vector<Misuse> kMisuses = {
    {"if (t == 0) load(1024); mbarrier_wait(barrier, 0); multiply(); finish();", nullptr},
    {"if (t == 0) load(1024); sync_block(); multiply(); finish();", "has not been waited for"},
    {"if (t == 0) load(1024); sync_block(); mbarrier_wait(barrier, 1); load_shared<int>(tile);",
     "has not been waited for"},
    {"if (t == 0) load(2048); mbarrier_wait(barrier, 0);", "deadlock"},
    {"if (t == 0) load(0);", "exits during a load"},
    {"if (t == 0) { load(1024); mbarrier_arrive(barrier); }", "one arrival too many"},
    {"mbarrier_wait(barrier + 8, 0);", "not initialised"},
    {"if (t == 0) { mbarrier_init(barrier, 1); load(1024); }", "no proxy fence"},
    {"multiply(); sync_block(); if (t == 0) load(1024); sync_block(); finish();",
     "has not been waited for"},
    {"if (t < 128) { multiply(); finish(); } else if (t == 128) load(1024);"
     "mbarrier_wait(barrier, 0);",
     "no barrier orders"},
    {"if (t == 0) store_shared(tile, 1); sync_block(); multiply(); finish();", "no proxy fence"},
    {"if (t == 1) store_shared(tile, 1); sync_block(); if (t == 0) fence_async_shared();"
     "sync_block(); multiply(); finish();",
     "no proxy fence"},
    {"load_shared<int>(tile); sync_block(); if (t == 0) load(1024); mbarrier_wait(barrier, 0);",
     "read with no proxy fence"},
    {"load_shared<int>(tile); if (t != 77) fence_async_shared(); sync_block();"
     "if (t == 0) load(1024); mbarrier_wait(barrier, 0);",
     "thread 77 read with no proxy fence"},
    {"load_shared<int>(tile); fence_async_shared(); sync_block(); if (t == 0) load(1024);"
     "mbarrier_wait(barrier, 0);",
     nullptr},
    {"multiply(); finish(); wgmma<kHalf, 32, false, true>(d, a, b);", "no fence"},
    {"multiply(); a[2] = 1; finish();", "operand register changed"},
    {"multiply(); multiply(); wgmma_wait<1>();", "exits during an MMA"},
    {"if (t < 96) { multiply(); finish(); }", "other warpgroup instructions"},
    {"wgmma_fence(); wgmma<kHalf, 32, false, false>(d, a, b + t % 2); "
     "wgmma_commit();",
     "different MMAs"},
    {"wgmma_fence(); wgmma<kHalf, 32, false, false>(d, a, b + 256); wgmma_commit();",
     "out of bounds"},
    {"if (t == 0) tma_load(tile + 128, p.from, 0, 0, 0, 0, barrier);", "not aligned to 1024"},
    {"if (t == 0) tma_load(tile, p.from, 3, 0, 0, 0, barrier);", "multiple of 16 bytes"},
    {"if (t == 0) tma_load(tile, p.to, 0, 0, 0, 0, barrier);", "never encoded"},
    {"if (t == 0) load_bulk(tile, p.out, 24, barrier);", "bulk copy of 24 bytes"},
    {"if (t == 0) tma_store(p.from, 0, 0, 0, 0, tile);", "of an allocation of 1016"},
    {"if (t == 0) { store_bulk(p.out, tile, 16); commit_stores(); }", "store has read"},
    {"if (t == 0) { store_bulk(p.out, tile, 16); wait_for_stores(); store_shared(tile, 1); }",
     "has not been waited for"},
    {"if (t == 0) { store_shared(tile, 1); store_bulk(p.out, tile, 16); }", "no proxy fence"},
    {"if (t < 128) shrink_registers<24>(); else grow_registers<240>();", nullptr},
    {"if (t < 128) shrink_registers<32>(); else grow_registers<240>();", "registers to be given"},
    {"shrink_registers<176>();", "cannot shrink from 168"},
};

// One kernel holds them all, since compiling takes longer than running.
TEST_F(HopperProbe, MisusesAreReported) {
  if (!emulated()) GTEST_SKIP() << "a GPU would hang or give wrong numbers";
  std::string body = kSetUp;
  for (size_t i = 0; i < kMisuses.size(); ++i) {
    body += concat("if (p.value[0] == ", i, ") {", kMisuses[i].code, "}\n");
  }
  // The last row ends 8 bytes short of a piece, and so does the allocation.
  const void* rows = device().upload(std::vector<u16>(508));
  const cuda::TensorMap map =
      encode({rows, DType::kFloat16, 4, {60, 8, 1, 1}, {2, 128, 16, 16}, {64, 8, 1, 1}, 128});
  u32* out = device().upload(std::vector<u32>(64));
  for (size_t i = 0; i < kMisuses.size(); ++i) {
    std::string report;
    try {
      run(body, {1, 384, 4112}, {map, {}, out, {i}});
    } catch (const std::exception& error) {
      report = error.what();
    }
    if (kMisuses[i].report == nullptr) {
      EXPECT_EQ(report, "") << kMisuses[i].code;
    } else {
      EXPECT_THAT(report, ::testing::HasSubstr(kMisuses[i].report)) << kMisuses[i].code;
    }
  }
}

}  // namespace
}  // namespace trueattn::testing
