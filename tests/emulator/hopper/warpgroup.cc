// Warpgroup MMAs and register budgets. An MMA holds its operands from its commit, and is
// computed only when its warp waits for it.
#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "hopper/addressing.h"
#include "hopper/instructions.h"
#include "hopper/proxy.h"
#include "machine.h"

namespace trueattn::emulator {
namespace {

constexpr int kGroupWarps = 4;
constexpr u32 kWarpRows = 16;
constexpr u32 kDepth = 16;
constexpr u32 kMaxColumns = 256;

struct StartedProduct : Product {
  std::array<u32, 4> a_at_start;
};

using LaneProducts = std::array<std::vector<StartedProduct>, kLanes>;

struct Warp {
  LaneProducts open;
  std::deque<LaneProducts> groups;
  std::array<bool, kLanes> fenced{};
  u64 history = 0;  // A hash of the instructions that the whole warpgroup must share.
  int registers = 0;

  void record(u64 value) { history = history * 0x100000001b3ULL + value; }
};

class Warps : public BlockState {
 public:
  Warps() {
    // What the compiler gives each thread of a kernel that is alone on its multiprocessor.
    for (Warp& warp : warps_) warp.registers = lesser(65536 / block_threads() / 8 * 8, 248);
  }

  Warp& own() { return warps_.at(place().thread / kLanes); }

  // Each of a multiprocessor's four parts has its own registers, and one warp of every group.
  int& spare_registers() { return spare_registers_.at(place().thread / kLanes % kGroupWarps); }

  void on_block_exit() override {
    for (int i = 0; i < kMaxWarps; ++i) {
      const Warp& warp = warps_.at(i);
      if (!warp.groups.empty() || !warp.open[0].empty()) fault("warp ", i, " exits during an MMA");
      if (warp.history != warps_.at(i - i % kGroupWarps).history) {
        fault("warp ", i, " ran other warpgroup instructions than the first of its group");
      }
    }
  }

 private:
  std::array<Warp, kMaxWarps> warps_;
  std::array<int, kGroupWarps> spare_registers_{};
};

Warp& own_warp() { return block_state<Warps>().own(); }

// Calls visit(address, n, k) for the first element of each 16-byte piece of an operand.
template <class Visit>
void for_each_piece(u64 bits, bool transposed, u32 first, u32 count, const Visit& visit) {
  const Descriptor descriptor(bits, transposed);
  for (u32 n = 0; n < count; n += transposed ? 8 : 1) {
    for (u32 k = 0; k < kDepth; k += transposed ? 1 : 8) {
      visit(descriptor.address(first + n, k), n, k);
    }
  }
}

u32 first_row() { return place().thread / kLanes % kGroupWarps * kWarpRows; }

void hold_operands(const Product& product) {
  if (((product.a | product.b) & ~Descriptor::kKnownBits) != 0) {
    fault("a descriptor has a field that overflows");
  }
  const auto hold = [](u32 address, u32, u32) {
    begin_shared_read(address, kPieceBytes, kPieceBytes);
    check_fenced("an MMA", address, kPieceBytes);
  };
  if (product.a_registers == nullptr)
    for_each_piece(product.a, false, first_row(), kWarpRows, hold);
  for_each_piece(product.b, product.transposed_b, 0, product.columns, hold);
}

using Matrix = std::array<std::array<float, kMaxColumns>, kDepth>;  // [k][n]

void take_operand(Matrix& to, DType type, u64 bits, bool transposed, u32 first, u32 count) {
  for_each_piece(bits, transposed, first, count, [&](u32 address, u32 n, u32 k) {
    std::array<u16, 8> piece{};
    std::memcpy(piece.data(), unchecked_shared(address, kPieceBytes, 1), kPieceBytes);
    finish_shared_read(address, kPieceBytes);
    for (u32 i = 0; i < piece.size(); ++i) {
      (transposed ? to[k][n + i] : to[k + i][n]) =
          type == DType::kBFloat16 ? bfloat16_to_float(piece[i]) : float16_to_float(piece[i]);
    }
  });
}

void take_registers(Matrix& to, const StartedProduct& product, u32 lane) {
  for (u32 r = 0; r < 4; ++r) {
    const u32 pair = product.a_registers[r];
    if (pair != product.a_at_start.at(r)) fault("an operand register changed during its MMA");
    const u32 row = lane / 4 + r % 2 * 8;
    const u32 k = lane % 4 * 2 + r / 2 * 8;
    to[k][row] = unpack(product.type, static_cast<u16>(pair));
    to[k + 1][row] = unpack(product.type, static_cast<u16>(pair >> 16));
  }
}

void compute(const LaneProducts& lanes, size_t index) {
  // Too large for a fiber's stack. Nothing here yields.
  static thread_local Matrix a, b, d;
  const Product& product = lanes[0][index];
  const auto columns = static_cast<u32>(product.columns);
  if (product.a_registers == nullptr) {
    take_operand(a, product.type, product.a, false, first_row(), kWarpRows);
  } else {
    for (u32 lane = 0; lane < kLanes; ++lane) take_registers(a, lanes[lane][index], lane);
  }
  take_operand(b, product.type, product.b, product.transposed_b, 0, columns);
  for (u32 row = 0; row < kWarpRows; ++row) {
    std::fill_n(d[row].begin(), columns, 0.0F);
    for (u32 k = 0; k < kDepth; ++k) {
      const float factor = a[k][row];
      for (size_t n = 0; n < columns; ++n) d[row][n] += factor * b[k][n];
    }
  }
  for (u32 lane = 0; lane < kLanes; ++lane) {
    float* sums = lanes[lane][index].sums;
    for (u32 r = 0; r < columns / 2; ++r) {
      const float term = d[lane / 4 + r / 2 % 2 * 8][r / 4 * 8 + lane % 4 * 2 + r % 2];
      sums[r] = product.accumulate ? sums[r] + term : term;
    }
  }
}

void commit_warp(std::span<void* const, kLanes> /*operands*/) {
  Warp& warp = own_warp();
  for (const auto& lane : warp.open) {
    const auto alike = [](const Product& x, const Product& y) {
      return x.a == y.a && x.b == y.b && x.columns == y.columns;
    };
    if (!std::ranges::equal(lane, warp.open[0], alike)) fault("lanes start different MMAs");
  }
  for (const Product& product : warp.open[0]) {
    hold_operands(product);
    warp.record(product.a);
    warp.record(product.b);
  }
  warp.groups.push_back(std::exchange(warp.open, {}));
}

void wait_in_warp(std::span<void* const, kLanes> operands) {
  Warp& warp = own_warp();
  const int pending = *static_cast<const int*>(operands[0]);
  warp.record(pending);
  warp.fenced.fill(false);
  for (; static_cast<int>(warp.groups.size()) > pending; warp.groups.pop_front()) {
    const LaneProducts& group = warp.groups.front();
    for (size_t i = 0; i < group[0].size(); ++i) compute(group, i);
  }
}

}  // namespace

void wgmma_fence() {
  enter_hopper_instruction();
  if (block_threads() % (kGroupWarps * kLanes) != 0) fault("the block has an incomplete warpgroup");
  own_warp().fenced.at(place().thread % kLanes) = true;
}

void wgmma(const Product& product) {
  Warp& warp = own_warp();
  const int lane = place().thread % kLanes;
  if (!warp.fenced.at(lane)) fault("an MMA starts with no fence since the last wait");
  StartedProduct started{product, {}};
  if (product.a_registers != nullptr)
    std::copy_n(product.a_registers, 4, started.a_at_start.data());
  warp.open.at(lane).push_back(started);
}

void wgmma_commit() { across_warp("wgmma.commit_group", commit_warp, nullptr); }

void wgmma_wait(int pending_groups) {
  across_warp("wgmma.wait_group", wait_in_warp, &pending_groups);
}

void set_registers(int count, bool grow) {
  enter_hopper_instruction();
  const auto converge = [](std::span<void* const, kLanes>) {};
  if (place().thread % kLanes == 0) {
    Warp& warp = own_warp();
    const int more = count - warp.registers;
    if (count < 24 || count > 256 || count % 8 != 0 || (grow ? more < 0 : more > 0)) {
      fault("setmaxnreg cannot ", grow ? "grow" : "shrink", " from ", warp.registers, " to ",
            count);
    }
    int& spare = block_state<Warps>().spare_registers();
    wait_until("registers to be given back", [&] { return spare >= more; });
    spare -= more;
    warp.registers = count;
    warp.record(count);
  }
  across_warp("setmaxnreg", converge, nullptr);
}

}  // namespace trueattn::emulator
