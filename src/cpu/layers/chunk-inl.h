// The row shape's chunk on the CPU. Along a row, a vector holds neighbouring columns and a row's
// own values fill all its lanes. Across rows, each lane has a row to itself.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LAYERS_CHUNK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#undef TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#else
#define TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#endif

#include <array>
#include <limits>

#include "cpu/layers/kernels.h"
#include "cpu/layers/lanes-inl.h"
#include "cpu/layers/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {

#include "common/layers/programs.inl"

template <class RealType>
class Chunk {
 public:
  using Real = RealType;
  using V = Lanes<Real>;
  static constexpr int kN = kLanes<Real>;
  using Tile = std::array<V, kTileBytes / sizeof(V)>;

  HWY_INLINE Chunk(const RowProblem& p, LaneGroup rows, i64 chunk, bool repeats_columns)
      : p_(p),
        rows_(rows),
        begin_(chunk * p.chunk_length),
        length_(p.length_of(chunk)),
        full_slots_(p.across ? length_ : length_ / kN),
        slots_(p.across ? length_ : (length_ + kN - 1) / kN),
        repeats_columns_(repeats_columns) {}

  HWY_INLINE int length() const { return length_; }
  HWY_INLINE bool records() const { return true; }
  HWY_INLINE bool repeats_columns() const { return repeats_columns_; }

  template <class Body>
  HWY_INLINE void each(const Body& body) const {
    const int slots = slots_;
    for (int i = 0; i < slots; ++i) body(i);
  }

  template <int N, class Body>
  HWY_INLINE Terms<V, N> sums(const Body& body) const {
    Terms<V, N> sum = fold<N>(body, V(0), [](V a, V b) TRUEATTN_BODY { return a + b; });
    for (int n = 0; !p_.across && n < N; ++n)
      sum.at[n] = hn::SumOfLanes(Tag<Real>(), sum.at[n].raw);
    return sum;
  }

  HWY_INLINE V maximum(const Tile& tile) const {
    const V max = fold<1>([&](int i) TRUEATTN_BODY { return Terms<V, 1>{{tile[i]}}; },
                          V(std::numeric_limits<Real>::lowest()),
                          [](V a, V b) TRUEATTN_BODY { return larger(a, b); })
                      .at[0];
    return p_.across ? max : V(hn::MaxOfLanes(Tag<Real>(), max.raw));
  }

  template <class Body>
  HWY_INLINE V per_row(const Body& body) const {
    V values(body(rows_.first));
    for (int lane = 1; lane < rows_.lanes; ++lane) reals(&values)[lane] = body(rows_.first + lane);
    return values;
  }

  HWY_NOINLINE V read(Role role, i64 field = 0) const {
    const i64 offset = p_.row_offset(role, rows_.first, field);
    if (!p_.across) return V(load_number<Real>(p_[role], offset));
    V values;
    Tiles<Real>::load(p_[role], Block{offset, p_[role].stride[0], 0, rows_.lanes, 1},
                      reals(&values));
    return values;
  }

  HWY_NOINLINE void write(Role role, V values, i64 field = 0) const {
    const Run run{p_.row_offset(role, rows_.first, field), p_[role].stride[0], rows_.lanes};
    Tiles<Real>::store(p_[role], run, reals(&values));
  }

  HWY_NOINLINE bool holds_class() const {
    for (int lane = 0; lane < rows_.lanes; ++lane) {
      if (class_place(lane) >= 0) return true;
    }
    return false;
  }

  HWY_NOINLINE void one_hot(Tile& tile) const {
    each([&](int i) TRUEATTN_BODY { tile[i] = V(0); });
    for (int lane = 0; lane < rows_.lanes; ++lane) {
      const i64 place = class_place(lane);
      if (place >= 0) reals(tile.data())[p_.across ? place * kN + lane : place] = 1;
    }
  }

  HWY_NOINLINE void load(Role role, Tile& tile, int field = 0) const {
    if (slots_ > full_slots_) tile[full_slots_] = V(0);
    each_run(role, field, tile, [&](const auto& piece, Real* to) TRUEATTN_BODY {
      Tiles<Real>::load(p_[role], piece, to);
    });
  }

  HWY_NOINLINE void store(Role role, Tile& tile) const {
    each_run(role, 0, tile, [&](const auto& piece, Real* from) TRUEATTN_BODY {
      Tiles<Real>::store(p_[role], piece, from);
    });
  }

 private:
  HWY_INLINE static Real* reals(V* vectors) { return reinterpret_cast<Real*>(vectors); }

  // Negative if the lane's class is not in this chunk.
  HWY_INLINE i64 class_place(int lane) const {
    const i64 place = class_of(p_, rows_.first + lane) - begin_;
    return place < length_ ? place : -1;
  }

  // Cuts the chunk where the fastest column axis starts again.
  template <class Move>
  HWY_INLINE void each_run(Role role, int field, Tile& tile, const Move& move) const {
    const i64 base = p_.row_offset(role, rows_.first, field);
    const i64 stride = p_.column_strides(role)[0];
    const i64 inner = p_.columns.size[0];
    for (int done = 0; done < length_;) {
      const i64 column = begin_ + done;
      const i64 left = inner - (column < inner ? column : column % inner);
      const int count = static_cast<int>(lesser<i64>(left, length_ - done));
      const i64 offset = base + p_.column_offset(role, column);
      if (p_.across) {
        move(Block{offset, p_[role].stride[0], stride, rows_.lanes, count}, reals(&tile[done]));
      } else {
        move(Run{offset, stride, count}, reals(tile.data()) + done);
      }
      done += count;
    }
  }

  // Joins the terms of all slots, lane by lane, in two chains that hide each other's latency.
  template <int N, class Body, class Join>
  HWY_INLINE Terms<V, N> fold(const Body& body, V neutral, const Join& join) const {
    Terms<V, N> even;
    for (V& value : even.at) value = neutral;
    Terms<V, N> odd = even;
    const auto add = [&](Terms<V, N>& to, const Terms<V, N>& terms) TRUEATTN_BODY {
      for (int n = 0; n < N; ++n) to.at[n] = join(to.at[n], terms.at[n]);
    };
    const int paired = full_slots_ & ~1;
    for (int i = 0; i < paired; i += 2) {
      add(even, body(i));
      add(odd, body(i + 1));
    }
    for (int i = paired; i < slots_; ++i) {
      const auto live = hn::FirstN(Tag<Real>(), i < full_slots_ ? kN : length_ % kN);
      Terms<V, N> terms = body(i);
      for (V& term : terms.at) term = select(live, term, neutral);
      add(odd, terms);
    }
    add(even, odd);
    return even;
  }

  const RowProblem& p_;
  LaneGroup rows_;
  i64 begin_;
  int length_, full_slots_, slots_;
  bool repeats_columns_;
};

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
