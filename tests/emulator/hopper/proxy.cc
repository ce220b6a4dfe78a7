#include "hopper/proxy.h"

#include <vector>

#include "hopper/addressing.h"
#include "hopper/instructions.h"
#include "machine.h"

namespace trueattn::emulator {
namespace {

class UnfencedWrites : public BlockState {
 public:
  void on_shared_write(int thread, u32 address, u32 bytes) override {
    for (u32 piece = address / kPieceBytes; piece * kPieceBytes < address + bytes; ++piece) {
      latest_.at(piece) = {thread, fences_.at(thread)};
    }
  }

  void fence() { ++fences_.at(place().thread); }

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

  std::vector<Write> latest_ = std::vector<Write>(256 * 1024 / kPieceBytes);
  std::array<int, size_t{kMaxWarps} * kLanes> fences_{};
};

}  // namespace

void enter_hopper_instruction() {
  if (architecture() != 90) fault("an instruction of sm_90a on sm_", architecture());
  block_state<UnfencedWrites>();
}

void check_fenced(const char* instruction, u32 address, u32 bytes) {
  block_state<UnfencedWrites>().check(instruction, address, bytes);
}

void fence_async_shared() { block_state<UnfencedWrites>().fence(); }

}  // namespace trueattn::emulator
