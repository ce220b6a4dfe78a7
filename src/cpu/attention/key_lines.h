// The lines of a tile's keys in k, v or a gradient of theirs, wherever pages put them.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/attention/prefetch.h"

namespace trueattn::cpu {

class KeyLines {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only `count` offsets are ever read.
  KeyLines(const Unit& unit, const Operand& x, i64 page_stride, int first, int count)
      : lines_(unit.by_key(x)), count_(count) {
    const Problem& p = unit.problem;
    if (!p.paged()) {
      add_run(0, count, first * lines_.token_bytes);
      return;
    }
    const PageTable table(p, unit.batch);
    int slot = first % p.pages.size;
    for (int done = 0, index = first / p.pages.size; done < count; ++index, slot = 0) {
      const int run = lesser(p.pages.size - slot, count - done);
      add_run(done, run,
              table.page(p, index) * page_stride * size_of(x.type) + slot * lines_.token_bytes);
      done += run;
    }
  }

  static KeyLines of_keys(const Unit& unit, const KeyTile& tile) {
    return {unit, unit.problem.k, unit.problem.pages.k_stride, tile.first(), tile.count()};
  }
  static KeyLines of_values(const Unit& unit, const KeyTile& tile) {
    return {unit, unit.problem.v, unit.problem.pages.v_stride, tile.first(), tile.count()};
  }

  // It refers to this object.
  LineWalk<KeyOffset> walk(int columns) const {
    return {lines_, {offsets_.data(), static_cast<size_t>(count_)}, columns};
  }

 private:
  void add_run(int first, int count, i64 bytes) {
    const i64 step = lines_.token_bytes;
    for (int j = 0; j < count; ++j, bytes += step) offsets_[first + j] = {bytes};
  }

  Lines lines_;
  int count_;
  std::array<KeyOffset, kMaxTileKeys> offsets_;
};

}  // namespace trueattn::cpu
