// recorded.json holds the addresses that an H200's MMAs and TMA copies touched. On a GPU
// these tests check the PTX layer against it; on the emulator, its stand-in.
#include <filesystem>
#include <fstream>
#include <sstream>

#include "hopper/addressing.h"
#include "hopper/probe.h"

namespace trueattn::testing {
namespace {

// One of the file's innermost objects, whose values are numbers, strings or arrays of numbers.
class Record {
 public:
  explicit Record(std::string text) : text_(std::move(text)) {}

  bool has(const std::string& text) const { return text_.find(text) != std::string::npos; }

  std::vector<int> numbers(const std::string& key) const {
    const size_t begin = text_.find('"' + key + '"') + key.size() + 2;
    std::string value = text_.substr(begin, text_.find('"', begin) - begin);
    for (char& c : value) c = std::isdigit(c) != 0 ? c : ' ';
    std::istringstream words(value);
    return {std::istream_iterator<int>(words), {}};
  }
  int number(const std::string& key) const { return numbers(key).at(0); }

  std::string head() const { return text_.substr(0, 90); }

 private:
  std::string text_;
};

std::vector<Record> records_with(const std::string& key) {
  // Beside the program, so that the two can be carried to another machine.
  std::ifstream file(
      std::filesystem::canonical("/proc/self/exe").replace_filename("recorded.json"));
  std::vector<Record> records;
  for (std::string text; std::getline(file, text, '{');) {
    if (Record record(text); record.has(key)) records.push_back(std::move(record));
  }
  return records;
}

u64 descriptor_of(const Record& record) {
  const int width = record.number("swizzle");
  const u64 mode = width == 0 ? 0 : width == 128 ? 1 : width == 64 ? 2 : 3;
  const auto field = [&](const char* key) { return static_cast<u64>(record.number(key) / 16); };
  return field("start") | field("leading") << 16 | field("stride") << 32 | mode << 62;
}

TEST(HopperAddressing, ReproducesEveryRecordedProduct) {
  const std::vector<Record> records = records_with("byte_offsets");
  ASSERT_EQ(records.size(), 28);
  for (const Record& record : records) {
    const emulator::Descriptor descriptor(descriptor_of(record), record.number("transposed") != 0);
    const std::vector<int> recorded = record.numbers("byte_offsets");
    ASSERT_GE(recorded.size(), 64 * 16);
    for (u32 i = 0; i < recorded.size(); ++i) {
      ASSERT_EQ(descriptor.address(i / 16, i % 16), recorded[i]) << record.head();
    }
  }
}

// Multiplies the described operand by a matrix that picks its 16 summed elements apart. Element i
// of shared memory holds i % 256 in a first pass and i / 256 in a second, as float16 is exact only
// so far. value: the descriptor, whether it is A, whether it is transposed.
constexpr const char* kProductProbe = R"(
    const u32 picker = shared + 49152;
    const int row = t / 32 * 16 + t % 32 / 4, column = t % 4 * 2;
    for (int pass = 0; pass < 2; ++pass) {
      for (int i = 2 * t; i < 24576; i += 256) {
        const float digit = pass == 0 ? i % 256 : i / 256;
        store_shared(shared + 2 * i, pack<kHalf>(digit, pass == 0 ? digit + 1 : digit));
      }
      for (int k = 0; k < 16; k += 2) {
        store_shared(picker + k / 8 * 2048 + t * 16 + k % 8 * 2, pack<kHalf>(t == k, t == k + 1));
      }
      fence_async_shared();
      sync_block();
      u32 a[4];
      for (int r = 0; r < 4; ++r) {
        const int gap = row + r % 2 * 8 - column - r / 2 * 8;
        a[r] = pack<kHalf>(gap == 0, gap == 1);
        pin(a[r]);
      }
      const u64 probed = p.value[0] + shared / 16;
      float d[16][4];
      wgmma_fence();
      if (p.value[1] != 0) {
        wgmma<kHalf, 128, false, false>(d, probed, picker / 16 | 128 << 16 | u64{8} << 32);
      } else if (p.value[2] != 0) {
        wgmma<kHalf, 128, true, false>(d, a, probed);
      } else {
        wgmma<kHalf, 128, false, false>(d, a, probed);
      }
      wgmma_commit();
      wgmma_wait<0>();
      #pragma unroll
      for (int r = 0; r < 64; ++r) {
        pin(d[r / 4][r % 4]);
        const int m = row + r / 2 % 2 * 8, n = r / 4 * 8 + column + r % 2;
        const int outer = p.value[1] != 0 ? m : n, k = p.value[1] != 0 ? n : m;
        if (k < 16) p.out[outer * 16 + k] += static_cast<u32>(d[r / 4][r % 4]) * (pass == 0 ? 2 : 512);
      }
      sync_block();
    })";

TEST_F(HopperProbe, ProductsReadWhatHardwareRead) {
  int probed = 0;
  for (const Record& record : records_with("byte_offsets")) {
    const u64 is_a = record.has("\"A\"") ? 1 : 0;
    const u64 transposed = record.number("transposed");
    if (is_a != 0 && transposed != 0) continue;  // The PTX layer has no such MMA.
    const std::vector<int> recorded = record.numbers("byte_offsets");
    int* out = device().upload(std::vector<int>(recorded.size()));
    run(kProductProbe, {1, 128, 52 * 1024},
        {{}, {}, reinterpret_cast<u32*>(out), {descriptor_of(record), is_a, transposed}});
    EXPECT_EQ(device().download(out, recorded.size()), recorded) << record.head();
    ++probed;
  }
  EXPECT_EQ(probed, 21);
}

// value: the box's corner, and its bytes.
constexpr const char* kCopyProbe = R"(
    if (t > 0) return;
    const u32 barrier = shared + 2048;
    const int x = p.value[0], y = p.value[1], bytes = p.value[2];
    mbarrier_init(barrier, 1);
    fence_async_shared();
    mbarrier_arrive_expecting(barrier, bytes);
    tma_load(shared, p.from, x, y, 0, 0, barrier);
    mbarrier_wait(barrier, 0);
    for (int i = 0; i < bytes / 2; ++i) p.out[i] = load_shared<u16>(shared + 2 * i);
    tma_store(p.to, x, y, 0, 0, shared);
    commit_stores();
    wait_for_stores();)";

// The tensor has 20 rows of 84 elements, 88 apart, counted from 1.
TEST_F(HopperProbe, TensorCopiesMoveWhatHardwareMoved) {
  constexpr int kPitch = 88;
  constexpr u16 kUntouched = 0xffff;
  std::vector<u16> counting(size_t{20} * kPitch);
  for (size_t i = 0; i < counting.size(); ++i) counting[i] = i + 1;
  const std::vector<Record> records = records_with("shared_cells");
  ASSERT_EQ(records.size(), 8);
  for (const Record& record : records) {
    SCOPED_TRACE(record.head());
    const std::vector<int> box = record.numbers("box");
    const auto map = [&](const u16* data) {
      return encode({data,
                     DType::kFloat16,
                     4,
                     {84, 20, 1, 1},
                     {2, i64{2} * kPitch, 16, 16},
                     {box[1], box[0], 1, 1},
                     record.number("swizzle")});
    };
    const std::vector<int> cells = record.numbers("shared_cells");
    int* out = device().upload(std::vector<int>(cells.size()));
    std::vector<u16> target(size_t{32} * kPitch, kUntouched);
    const u16* to = device().upload(target);
    const auto at = [&](const char* key) { return static_cast<u64>(record.number(key)); };
    run(kCopyProbe, {1, 32, 2056},
        {map(device().upload(counting)),
         map(to),
         reinterpret_cast<u32*>(out),
         {at("x"), at("y"), 2 * cells.size()}});
    EXPECT_EQ(device().download(out, cells.size()), cells);

    target = device().download(to, target.size());
    const std::vector<int> rows = record.numbers("stored_rows");
    const std::vector<int> columns = record.numbers("stored_columns");
    for (int i = 0; i < static_cast<int>(target.size()); ++i) {
      const bool stored = rows[0] <= i / kPitch && i / kPitch <= rows[1] &&
                          columns[0] <= i % kPitch && i % kPitch <= columns[1];
      ASSERT_EQ(target[i] != kUntouched, stored) << "element " << i;
      ASSERT_TRUE(!stored || i % kPitch >= 84 || target[i] == i + 1) << "element " << i;
    }
  }
}

TEST_F(HopperProbe, BulkAdditionsAddToWhatWasStored) {
  auto* out = device().upload(std::vector<float>(128, 100));
  run(R"(
      store_shared(shared + 4 * t, t + 0.25f);
      fence_async_shared();
      sync_block();
      if (t > 0) return;
      store_bulk(p.out, shared, 256);
      commit_stores();
      wait_for_stores();
      add_bulk(reinterpret_cast<float*>(p.out), shared, 512);
      commit_stores();
      wait_for_stores();)",
      {1, 128, 512}, {{}, {}, reinterpret_cast<u32*>(out), {}});
  const std::vector<float> sums = device().download(out, 128);
  for (int i = 0; i < 128; ++i) EXPECT_EQ(sums[i], i < 64 ? 2 * i + 0.5 : i + 100.25);
}

TEST_F(HopperProbe, TheDriverRefusesWhatCudaDocumentsAsInvalid) {
  using Layout = cuda::TensorMapLayout;
  const u16* data = device().upload(std::vector<u16>(4096));
  const Layout valid{data, DType::kBFloat16, 2, {64, 64}, {2, 128}, {64, 8}, 128};
  EXPECT_NO_THROW(encode(valid));
  const std::vector<std::function<void(Layout&)>> spoilers = {
      [&](Layout& layout) { layout.data = data + 4; },
      [](Layout& layout) { layout.rank = 0; },
      [](Layout& layout) { layout.size[1] = 0; },
      [](Layout& layout) { layout.size[1] = (i64{1} << 32) + 1; },
      [](Layout& layout) { layout.stride_bytes[1] = 136; },
      [](Layout& layout) { layout.stride_bytes[1] = i64{1} << 40; },
      [](Layout& layout) { layout.box[1] = 0; },
      [](Layout& layout) { layout.box[1] = 257; },
      [](Layout& layout) { layout.box[0] = 72; },
      [](Layout& layout) { layout.box[0] = 12, layout.swizzle_bytes = 0; },
  };
  for (size_t i = 0; i < spoilers.size(); ++i) {
    Layout layout = valid;
    spoilers[i](layout);
    EXPECT_ANY_THROW(encode(layout)) << "spoiler " << i;
  }
}

}  // namespace
}  // namespace trueattn::testing
