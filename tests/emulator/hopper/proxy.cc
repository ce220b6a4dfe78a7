#include "hopper/proxy.h"

#include <algorithm>
#include <vector>

#include "hopper/addressing.h"
#include "hopper/instructions.h"
#include "machine.h"

namespace trueattn::emulator {
namespace {

class UnfencedAccesses : public BlockState {
 public:
  void on_shared_write(int thread, u32 address, u32 bytes) override {
    for (u32 piece = address / kPieceBytes; piece * kPieceBytes < address + bytes; ++piece) {
      latest_.at(piece) = {thread, fences_.at(thread)};
    }
  }

  void on_shared_read(int thread, u32 address, u32 bytes) override {
    std::vector<u32>& pieces = pieces_read_.at(thread);
    for (u32 piece = address / kPieceBytes; piece * kPieceBytes < address + bytes; ++piece) {
      pieces.push_back(piece);
      ++reads_.at(piece);
    }
  }

  void fence() {
    const int thread = place().thread;
    ++fences_.at(thread);
    for (const u32 piece : pieces_read_[thread]) --reads_[piece];
    pieces_read_[thread].clear();
  }

  void check_reads(u32 address, u32 bytes) const {
    for (u32 piece = address / kPieceBytes; piece * kPieceBytes < address + bytes; ++piece) {
      if (reads_.at(piece) == 0) continue;
      const auto* reader = std::ranges::find_if(pieces_read_, [&](const std::vector<u32>& pieces) {
        return std::ranges::find(pieces, piece) != pieces.end();
      });
      fault("a bulk load overwrites shared address ", piece * kPieceBytes, ", which thread ",
            reader - pieces_read_.begin(), " read with no proxy fence after it");
    }
  }

  void check(const char* instruction, u32 address, u32 bytes) const {
    for (u32 piece = address / kPieceBytes; piece * kPieceBytes < address + bytes; ++piece) {
      const Write& write = latest_.at(piece);
      if (write.thread >= 0 && fences_.at(write.thread) == write.fences_before) {
        fault(instruction, " touches shared address ", piece * kPieceBytes, ", which thread ",
              write.thread, " wrote with no proxy fence after it");
      }
    }
  }

 private:
  struct Write {
    int thread = -1;
    int fences_before = 0;
  };

  static constexpr size_t kPieces = 256 * 1024 / kPieceBytes;
  static constexpr size_t kThreads = size_t{kMaxWarps} * kLanes;

  std::vector<Write> latest_ = std::vector<Write>(kPieces);
  std::array<int, kThreads> fences_{};
  // Since each thread's latest fence, by piece and by thread.
  std::vector<int> reads_ = std::vector<int>(kPieces);
  std::array<std::vector<u32>, kThreads> pieces_read_;
};

}  // namespace

void enter_hopper_instruction() {
  if (architecture() != 90) fault("an instruction of sm_90a on sm_", architecture());
  block_state<UnfencedAccesses>();
}

void check_fenced(const char* instruction, u32 address, u32 bytes) {
  block_state<UnfencedAccesses>().check(instruction, address, bytes);
}

void check_overwritable(u32 address, u32 bytes) {
  check_fenced("a bulk load", address, bytes);
  block_state<UnfencedAccesses>().check_reads(address, bytes);
}

void fence_async_shared() { block_state<UnfencedAccesses>().fence(); }

}  // namespace trueattn::emulator
