// The base PTX layer. On a GPU these tests check the instructions; on the emulator, their
// stand-ins.
#include <gtest/gtest.h>

#include <cmath>

#include "support/kernel_body.h"

namespace trueattn::testing {
namespace {

std::vector<u32> counting_halves() {
  std::vector<u32> pairs(128);
  for (u32 i = 0; i < pairs.size(); ++i) pairs[i] = 2 * i | (2 * i + 1) << 16;
  return pairs;
}

std::vector<int> halves(const std::vector<u32>& pairs, size_t first, size_t count) {
  std::vector<int> result;
  for (size_t i = first; i < first + count; ++i)
    result.push_back(static_cast<u16>(pairs[i / 2] >> i % 2 * 16));
  return result;
}

// The expected numbers in these two tests were recorded on an H200.
TEST(Ptx, LoadsMatricesAsHardwareDoes) {
  const auto out = run_body(R"(
      store_shared(shared + 16 * t, load_global<Packed<u32, 4>>(in + 4 * t));
      sync_warp();
      u32 plain[4], turned[4], two[2];
      load_matrices(plain, shared + 16 * t);
      load_matrices<true>(turned, shared + 16 * t);
      load_matrices<true>(two, shared + 16 * t);
      for (int i = 0; i < 4; ++i) {
        out[4 * t + i] = plain[i];
        out[128 + 4 * t + i] = turned[i];
        out[256 + 4 * t + i] = i < 2 ? two[i] : turned[i];
      })",
                            counting_halves(), 384, {1, 32, 512});
  // Lane 13.
  EXPECT_EQ(halves(out, 104, 8), std::vector({26, 27, 90, 91, 154, 155, 218, 219}));
  EXPECT_EQ(halves(out, 256 + 104, 8), std::vector({19, 27, 83, 91, 147, 155, 211, 219}));
  EXPECT_EQ(halves(out, 512, 256), halves(out, 256, 256));
}

TEST(Ptx, StoresMatricesAsHardwareDoes) {
  if (!gpu_with(90)) GTEST_SKIP() << "needs an sm_90 GPU";
  const auto out = run_body(R"(
      const u32 m[4] = {in[4 * t], in[4 * t + 1], in[4 * t + 2], in[4 * t + 3]};
      store_matrices(shared + 16 * t, m);
      store_matrices<true>(shared + 512 + 16 * t, m);
      sync_warp();
      for (int i = t; i < 256; i += 32) out[i] = load_shared<u32>(shared + 4 * i);)",
                            counting_halves(), 256, {1, 32, 1024}, *gpu_with(90));
  // Row 5 of matrix 1.
  EXPECT_EQ(halves(out, 104, 8), std::vector({162, 163, 170, 171, 178, 179, 186, 187}));
  EXPECT_EQ(halves(out, 256 + 104, 8), std::vector({19, 51, 83, 115, 147, 179, 211, 243}));
}

TEST(Ptx, MultipliesMatrices) {
  const auto a = [](int row, int k) { return (row * 7 + k * k * 3) % 11 - 5; };
  const auto b = [](int k, int column) { return (k * 5 + column * column) % 13 - 6; };
  std::vector<u32> in(384);
  for (int i = 0; i < 256; ++i) in[i] = bits_as<u32>(static_cast<float>(a(i / 16, i % 16)));
  for (int i = 0; i < 128; ++i) in[256 + i] = bits_as<u32>(static_cast<float>(b(i / 8, i % 8)));
  const auto out = run_body(R"(
      const float* x = reinterpret_cast<const float*>(in);
      const int group = t / 4, pair = t % 4 * 2;
      const auto multiply = [&]<DType Type>(u32* to) {
        u32 a[4], b[2];
        for (int r = 0; r < 4; ++r) {
          const float* at = x + (group + r % 2 * 8) * 16 + pair + r / 2 * 8;
          a[r] = pack<Type>(at[0], at[1]);
        }
        for (int r = 0; r < 2; ++r) {
          const float* at = x + 256 + (pair + r * 8) * 8 + group;
          b[r] = pack<Type>(at[0], at[8]);
        }
        float c[4] = {1000, 1000, 1000, 1000};
        mma<Type>(c, a, b[0], b[1]);
        for (int r = 0; r < 4; ++r) to[(group + r / 2 * 8) * 8 + pair + r % 2] = c[r];
      };
      multiply.template operator()<DType::kBFloat16>(out);
      multiply.template operator()<DType::kFloat16>(out + 128);)",
                            in, 256, {});
  for (int i = 0; i < 256; ++i) {
    int sum = 1000;
    for (int k = 0; k < 16; ++k) sum += a(i % 128 / 8, k) * b(k, i % 8);
    EXPECT_EQ(out[i], sum) << i;
  }
}

TEST(Ptx, ExchangesAndVotes) {
  const auto out = run_body(R"(
      u32* mine = out + 7 * t;
      mine[0] = shuffle(t, 5);
      mine[1] = shuffle_xor(t + 0.5, 3);
      mine[2] = ballot(t % 8 == 1);
      mine[3] = warp_any(t == 40) + 2 * warp_all(t < 63);
      mine[4] = warp_min(20 - t);
      mine[5] = warp_max(20 - t);
      mine[6] = count_ones(t);)",
                            {}, size_t{7} * 64, {1, 64, 0});
  EXPECT_EQ(std::vector(out.begin(), out.begin() + 7),
            std::vector<u32>({5, 3, 0x02020202, 2, -11U, 20, 0}));
  EXPECT_EQ(std::vector(out.end() - 7, out.end()),
            std::vector<u32>({37, 60, 0x02020202, 1, -43U, -12U, 6}));
}

TEST(Ptx, CopiesFillWithZerosAndLandByGroup) {
  const auto out = run_body(R"(
      if (t != 0) return;
      copy_async<16>(shared, in, 6);
      commit_copies();
      copy_async<8>(shared + 16, in + 2);
      copy_async<4>(shared + 24, in, 0);
      commit_copies();
      wait_for_copies<1>();
      store_global(out, load_shared<Packed<u32, 4>>(shared));
      wait_for_copies<0>();
      store_global(out + 4, load_shared<u64>(shared + 16));
      out[6] = load_shared<u16>(shared + 24) + load_shared<u8>(shared + 1);)",
                            {0x11223344, 0x55667788, 3, 4}, 7, {1, 32, 32});
  EXPECT_EQ(out, std::vector<u32>({0x11223344, 0x7788, 0, 0, 3, 4, 0x33}));
}

TEST(Ptx, ConvertsAndApproximates) {
  std::vector<u32> in;
  for (const float x : {1.00390625F, 1.01171875F, 70000.0F, -130.0F, NAN, 8.0F}) {
    in.push_back(bits_as<u32>(x));
  }
  const auto out = run_body(R"(
      const float* x = reinterpret_cast<const float*>(in);
      if (t != 0) return;
      out[0] = pack<DType::kBFloat16>(x[0], x[1]);
      out[1] = pack<DType::kFloat16>(x[2], x[3]);
      out[2] = -unpack_high<DType::kFloat16>(out[1]) + unpack_low<DType::kBFloat16>(out[0]);
      out[3] = bits_as<u32>(fast_exp2(x[3]));
      out[4] = 0.5F + fast_exp2(x[5]) + 80 * fast_reciprocal(x[5]);
      out[5] = ptx::max(x[4], x[5]);)",
                            in, 6, {});
  EXPECT_EQ(out, std::vector<u32>({0x3f823f80, 0xd8107c00, 131, 0, 266, 8}));
}

TEST(Ptx, OneThreadWinsASwapAndTheLargestValueStays) {
  const auto out = run_body(R"(
      int* cells = reinterpret_cast<int*>(out);
      raise_to(cells, t * 37 % 64 + block_index());
      if (compare_and_swap(cells + 1, 0, 5) == 0) fetch_add(cells + 2, 1);)",
                            {}, 3, {3, 64, 4});
  EXPECT_EQ(out, std::vector<u32>({65, 5, 1}));
}

TEST(Ptx, WideAdditionsCarry) {
  const auto out = run_body("add_to(reinterpret_cast<i64*>(out), t % 2 == 0 ? 0x80000001 : -2LL);",
                            {}, 2, {3, 64, 4});
  EXPECT_EQ(out, std::vector<u32>({0U - 96, 47}));
}

TEST(Ptx, BlocksTakeTurnsByTicket) {
  for (u64 schedule = 0; schedule < 8; ++schedule) {
    emulator::controls().schedule = emulator::Schedule::numbered(schedule);
    const auto out = run_body(R"(
        int* counters = reinterpret_cast<int*>(out);
        if (t == 0) store_shared(shared, fetch_add(counters, 1));
        sync_block();
        const int ticket = load_shared<int>(shared);
        if (t == 0) while (load_acquire(counters + 1) != ticket) sleep(20);
        sync_block();
        store_global(out + 4 + t, load_from_l2<u32>(out + 4 + t) * 3 + ticket);
        sync_block();
        if (t == 0) store_release(counters + 1, ticket + 1);)",
                              {}, 68, {11, 64, 4});
    u32 expected = 0;
    for (u32 ticket = 0; ticket < 11; ++ticket) expected = expected * 3 + ticket;
    EXPECT_EQ(std::vector(out.begin() + 4, out.end()), std::vector<u32>(64, expected));
  }
}

TEST(Ptx, ParametersMayPassFourKibibytes) {
  struct Parameters {
    std::array<u32, 8000> values;
    u32* out;
  } parameters{};
  CudaDevice device;
  parameters.values.back() = 7;
  parameters.out = device.upload(std::vector<u32>(1));
  device.run_source(R"(#include "cuda/kernels/ptx.cuh"
    namespace trueattn::cuda {
    struct Parameters { u32 values[8000]; u32* out; };
    template <class Settings> TRUEATTN_DEVICE void test(const Parameters& p) {
      if (ptx::thread_index() == 0) ptx::store_global(p.out, p.values[7999]);
    }})",
                    {}, parameters);
  EXPECT_EQ(device.download(parameters.out, 1)[0], 7);
}

TEST(Ptx, NamedBarriersPassDataBetweenWarps) {
  const auto out = run_body(R"(
      if (warp_index() == 2) return;
      for (int step = 0; step < 3; ++step) {
        if (warp_index() == 0) {
          if (step > 0) sync_barrier(2, 64);
          store_shared(shared + 4 * t, t + step);
          arrive_at_barrier(1, 64);
        } else {
          sync_barrier(1, 64);
          out[step] = warp_max(load_shared<int>(shared + 4 * lane_index()));
          if (step < 2) arrive_at_barrier(2, 64);
        }
      })",
                            {}, 3, {1, 96, 128});
  EXPECT_EQ(out, std::vector<u32>({31, 32, 33}));
}

}  // namespace
}  // namespace trueattn::testing
