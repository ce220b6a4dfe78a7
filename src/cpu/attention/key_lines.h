// The lines of a tile's keys in k, v or a gradient of theirs, wherever pages put them.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/attention/prefetch.h"

namespace trueattn::cpu {

// Calls visit(first key, keys, offset in bytes) for each run of evenly spaced lines.
template <class Visit>
void for_each_key_run(const Unit& unit, const Operand& x, i64 page_stride, TokenSpan keys,
                      const Visit& visit) {
  const Problem& p = unit.problem;
  const i64 size = size_of(x.type);
  if (!p.paged()) return visit(0, keys.count, keys.first * x.stride[0] * size);
  const PageTable table(p, unit.batch);
  int slot = keys.first % p.pages.size;
  for (int done = 0, index = keys.first / p.pages.size; done < keys.count; ++index, slot = 0) {
    const int run = lesser(p.pages.size - slot, keys.count - done);
    visit(done, run, (table.page(p, index) * page_stride + slot * x.stride[0]) * size);
    done += run;
  }
}

// Queues the keys and values of some units that lie side by side.
inline void enqueue_keys(PrefetchQueue& queue, const Unit& unit, int units, TokenSpan keys) {
  const Problem& p = unit.problem;
  keys.count = lesser(keys.count, unit.ranges.kv_len - keys.first);
  const auto add = [&](const Operand& x, i64 page_stride, int columns) {
    const Lines all = unit.by_key(x);
    for_each_key_run(unit, x, page_stride, keys, [&](int /*first*/, int count, i64 bytes) {
      enqueue(queue, {all[KeyOffset{bytes}], all.head_bytes, all.token_bytes}, units, {0, count},
              columns);
    });
  };
  add(p.k, p.pages.k_stride, p.dim);
  add(p.v, p.pages.v_stride, p.v_dim);
}

inline void enqueue_key_tangents(PrefetchQueue& queue, const Unit& unit, const Tangents& t,
                                 TokenSpan keys) {
  keys.count = lesser(keys.count, unit.ranges.kv_len - keys.first);
  if (t.t_k.present) enqueue(queue, unit.by_key(t.t_k), 1, keys, unit.problem.dim);
  if (t.t_v.present) enqueue(queue, unit.by_key(t.t_v), 1, keys, unit.problem.v_dim);
}

class KeyLines {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only `count` offsets are ever read.
  KeyLines(const Unit& unit, const Operand& x, i64 page_stride, int first, int count)
      : lines_(unit.by_key(x)), count_(count) {
    for_each_key_run(unit, x, page_stride, {first, count},
                     [&](int done, int run, i64 bytes) { add_run(done, run, bytes); });
  }

  // Of k or v, or of a tangent of theirs.
  static KeyLines of_keys(const Unit& unit, const KeyTile& tile, const Operand& k) {
    return {unit, k, unit.problem.pages.k_stride, tile.first(), tile.count()};
  }
  static KeyLines of_values(const Unit& unit, const KeyTile& tile, const Operand& v) {
    return {unit, v, unit.problem.pages.v_stride, tile.first(), tile.count()};
  }

  // It refers to this object.
  LineList<KeyOffset> list(int columns) const {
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
