// mbarriers and TMA. A load lands only when a thread waits on its barrier; a store
// reads, and later writes, only when its thread waits for that.
#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

#include "hopper/addressing.h"
#include "hopper/instructions.h"
#include "hopper/proxy.h"
#include "hopper/tensor_map.h"
#include "machine.h"

namespace trueattn::emulator {
namespace {

constexpr int kMaxBarrierCount = (1 << 20) - 1;

struct Barrier {
  int arrivals = 0;
  int missing_arrivals = 0;
  i64 expected_bytes = 0;
  std::vector<BoxPiece> loads;
  u32 phases = 0;
  Clock open, ended;

  bool can_end() const {
    return missing_arrivals == 0 && expected_bytes == static_cast<i64>(loads.size()) * kPieceBytes;
  }

  void end_phase() {
    for (const BoxPiece& piece : loads) {
      u8* to = finish_shared_write(piece.shared, kPieceBytes);
      std::memset(to, 0, kPieceBytes);
      if (piece.bytes_inside > 0) std::memcpy(to, piece.global, piece.bytes_inside);
    }
    if (!loads.empty()) release(open);
    loads.clear();
    expected_bytes = 0;
    missing_arrivals = arrivals;
    ended = open;
    ++phases;
  }
};

struct Store {
  std::vector<BoxPiece> pieces;
  bool add;
  bool committed = false;
  bool has_read = false;
  std::vector<std::array<float, 4>> values{};

  void read() {
    if (has_read) return;
    has_read = true;
    for (const BoxPiece& piece : pieces) {
      std::memcpy(values.emplace_back().data(), unchecked_shared(piece.shared, kPieceBytes, 1),
                  kPieceBytes);
      finish_shared_read(piece.shared, kPieceBytes);
    }
  }

  void write() {
    for (size_t i = 0; i < pieces.size(); ++i) {
      if (pieces[i].bytes_inside == 0) continue;
      write_global(pieces[i].global, kPieceBytes, kPieceBytes);
      if (add) {
        std::array<float, 4> old{};
        std::memcpy(old.data(), pieces[i].global, kPieceBytes);
        for (size_t j = 0; j < old.size(); ++j) {
          values[i][j] = flush_subnormal(flush_subnormal(old[j]) + flush_subnormal(values[i][j]));
        }
      }
      std::memcpy(pieces[i].global, values[i].data(), kPieceBytes);
    }
  }
};

class CopyEngine : public BlockState {
 public:
  std::map<u32, Barrier> barriers;
  std::map<int, std::vector<Store>> stores;  // By thread.

  void on_block_exit() override {
    for (const auto& [address, barrier] : barriers) {
      if (!barrier.loads.empty()) fault("the block exits during a load on mbarrier ", address);
    }
    for (auto& [thread, pending] : stores) {
      for (Store& store : pending) {
        if (!store.has_read) fault("the block exits before thread ", thread, "'s store has read");
        store.write();
      }
    }
  }
};

Barrier& barrier_at(u32 address) {
  auto& barriers = block_state<CopyEngine>().barriers;
  const auto found = barriers.find(address);
  if (found == barriers.end()) fault("mbarrier ", address, " is not initialised");
  return found->second;
}

std::vector<Store>& own_stores() { return block_state<CopyEngine>().stores[place().thread]; }

TensorLayout layout_of(const void* map) {
  if (reinterpret_cast<uintptr_t>(map) % 64 != 0) fault("a tensor map is not aligned to 64 bytes");
  TensorLayout layout{};
  std::memcpy(&layout, map, sizeof(layout));
  if (layout.mark != TensorLayout::kMark) fault("a tensor map was never encoded");
  return layout;
}

std::vector<BoxPiece> box_pieces(const void* map, const int (&corner)[4], u32 shared) {
  const TensorLayout layout = layout_of(map);
  if (layout.rank != 4) fault("a copy with 4 axes through a tensor map with ", int{layout.rank});
  if (i64{corner[0]} * layout.element_bytes % kPieceBytes != 0) {
    fault("a box starts at element ", corner[0], ", which is not on a multiple of 16 bytes");
  }
  unchecked_shared(shared, kPieceBytes, greater(128, 8 * layout.swizzle_bytes));
  return layout.pieces({corner[0], corner[1], corner[2], corner[3], 0}, shared);
}

std::vector<BoxPiece> linear_pieces(const void* global, u32 shared, int bytes) {
  if (bytes <= 0 || bytes % kPieceBytes != 0) fault("a bulk copy of ", bytes, " bytes");
  std::vector<BoxPiece> pieces;
  for (u32 at = 0; at < static_cast<u32>(bytes); at += kPieceBytes) {
    pieces.push_back({shared + at, static_cast<u8*>(const_cast<void*>(global)) + at, kPieceBytes});
  }
  return pieces;
}

void start_load(const std::vector<BoxPiece>& pieces, u32 barrier_address) {
  Barrier& barrier = barrier_at(barrier_address);
  check_fenced("a bulk load's mbarrier", barrier_address, 8);
  for (const BoxPiece& piece : pieces) {
    if (piece.bytes_inside > 0) read_global(piece.global, piece.bytes_inside, kPieceBytes);
    check_overwritable(piece.shared, kPieceBytes);
    begin_shared_write(piece.shared, kPieceBytes, kPieceBytes);
    barrier.loads.push_back(piece);
  }
}

void start_store(std::vector<BoxPiece> pieces, bool add) {
  for (const BoxPiece& piece : pieces) {
    if (piece.bytes_inside > 0) check_global(piece.global, kPieceBytes, kPieceBytes);
    check_fenced("a bulk store", piece.shared, kPieceBytes);
    begin_shared_read(piece.shared, kPieceBytes, kPieceBytes);
  }
  own_stores().push_back({std::move(pieces), add});
}

}  // namespace

void mbarrier_init(u32 barrier, int arrivals) {
  enter_hopper_instruction();
  if (arrivals < 1 || arrivals > kMaxBarrierCount) fault("an mbarrier for ", arrivals, " arrivals");
  write_shared(barrier, 8, 8);
  Barrier& state = block_state<CopyEngine>().barriers[barrier] = {};
  state.arrivals = state.missing_arrivals = arrivals;
}

void mbarrier_arrive(u32 barrier_address, int expected_bytes) {
  Barrier& barrier = barrier_at(barrier_address);
  read_shared(barrier_address, 8, 8);
  if (barrier.missing_arrivals == 0) {
    fault("one arrival too many at mbarrier ", barrier_address, ", whose loads may be in flight");
  }
  barrier.expected_bytes += expected_bytes;
  if (expected_bytes < 0 || barrier.expected_bytes > kMaxBarrierCount) {
    fault("an mbarrier expects ", barrier.expected_bytes, " bytes");
  }
  release(barrier.open);
  if (--barrier.missing_arrivals > 0 || barrier.expected_bytes > 0) return;
  if (!barrier.loads.empty()) fault("mbarrier ", barrier_address, " was not told of its loads");
  barrier.end_phase();
}

void mbarrier_wait(u32 barrier_address, u32 parity) {
  Barrier& barrier = barrier_at(barrier_address);
  read_shared(barrier_address, 8, 8);
  if (parity > 1) fault("a wait for parity ", parity);
  const auto has_ended = [&] { return barrier.phases % 2 != parity; };
  wait_until("an mbarrier", [&] { return has_ended() || barrier.can_end(); });
  if (!has_ended()) {
    acquire(barrier.open);
    barrier.end_phase();
  }
  acquire(barrier.ended);
}

void check_tensor_map(const void* map) { layout_of(map); }

void tma_load(u32 to, const void* map, const int (&corner)[4], u32 barrier) {
  start_load(box_pieces(map, corner, to), barrier);
}

void tma_store(const void* map, const int (&corner)[4], u32 from) {
  if (*std::min_element(corner, corner + 4) < 0) fault("a stored box starts before its tensor");
  start_store(box_pieces(map, corner, from), false);
}

void load_bulk(u32 to, const void* from, int bytes, u32 barrier) {
  start_load(linear_pieces(from, to, bytes), barrier);
}

void store_bulk(void* to, u32 from, int bytes, bool add) {
  start_store(linear_pieces(to, from, bytes), add);
}

void commit_stores() {
  for (Store& store : own_stores()) store.committed = true;
}

void wait_for_stores(bool until_written) {
  std::vector<Store>& stores = own_stores();
  for (Store& store : stores) {
    if (!store.committed) continue;
    store.read();
    if (until_written) store.write();
  }
  if (until_written) std::erase_if(stores, [](const Store& store) { return store.committed; });
}

}  // namespace trueattn::emulator
