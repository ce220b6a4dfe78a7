// The row shape's chunk on the CPU. Along a row, a vector holds neighbouring columns and a row's
// own values fill all its lanes. Across rows, each lane has a row to itself.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_LAYERS_CHUNK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#undef TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#else
#define TRUEATTN_CPU_LAYERS_CHUNK_INL_H_
#endif

#include <hwy/cache_control.h>

#include <array>
#include <limits>
#include <type_traits>

#include "cpu/layers/kernels.h"
#include "cpu/layers/lanes-inl.h"
#include "cpu/layers/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::layers::HWY_NAMESPACE {

#include "formulas/layers/programs.inl"

// Whole vectors of bfloat16, converted each time that they are read.
struct VectorsInMemory {
  // NOLINTNEXTLINE(readability-const-return-type): assigning to it must not compile.
  HWY_INLINE const Lanes<float> operator[](i64 slot) const {
    return load_as<float>(first + slot * step);
  }

  HWY_INLINE void store(i64 slot, Vec<float> value, Vec<float> next) const {
    if (step == kLanes<float>)
      return store_apart<float>(value, next, first + slot * step, kLanes<float>);
    store_apart<float>(value, next, first + slot * step, step);
  }

  hwy::bfloat16_t* first;
  i64 step;
};

// A Direct chunk's inputs and results pass through no tile, which lets the memory and the
// arithmetic work at once. It needs an even number of whole bfloat16 vectors, evenly spaced.
template <class RealType, bool Direct>
class RowChunk {
 public:
  using Real = RealType;
  using V = Lanes<Real>;
  static constexpr int kN = kLanes<Real>;
  using Tile = std::array<V, kTileBytes / sizeof(V)>;
  using Input = std::conditional_t<Direct, VectorsInMemory, Tile>;

  HWY_INLINE RowChunk(const RowProblem& p, LaneGroup rows, i64 chunk, bool repeats_columns)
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

  template <class Body>
  HWY_INLINE void produce(Role role, Input& a, const Body& body) const {
    produce(role, a, a, [&](int i, V value, V /*again*/) TRUEATTN_BODY { return body(i, value); });
  }

  template <class Body>
  HWY_INLINE void produce(Role role, Input& a, const Input& b, const Body& body) const {
    if constexpr (Direct) {
      // Copies, which the compiler knows that no store changes.
      const VectorsInMemory first = a;
      const VectorsInMemory second = b;
      const VectorsInMemory to = in_memory(role);
      const int slots = slots_;
      const auto value = [&](int i) TRUEATTN_BODY { return body(i, first[i], second[i]).raw; };
      const VectorsInMemory ahead = next_chunk(role, to, 4);
      int i = 0;
      // A formula is a long chain, so it takes four of them at once to keep the processor busy.
      for (; i + 4 <= slots; i += 4) {
        const std::array four{value(i), value(i + 1), value(i + 2), value(i + 3)};
        hwy::Prefetch(ahead.first + i * ahead.step);
        to.store(i, four[0], four[1]);
        to.store(i + 2, four[2], four[3]);
      }
      if (i < slots) to.store(i, value(i), value(i + 1));
    } else {
      each([&](int i) TRUEATTN_BODY { a[i] = body(i, a[i], b[i]); });
    }
  }

  template <int N, class Body>
  HWY_INLINE Terms<V, N> sums(const Body& body) const {
    Terms<V, N> sum = fold<N>(body, V(0), [](V a, V b) TRUEATTN_BODY { return a + b; });
    if (p_.across) return sum;
    sum.at[0] = hn::SumOfLanes(Tag<Real>(), sum.at[0].raw);
    if constexpr (N == 2) sum.at[1] = hn::SumOfLanes(Tag<Real>(), sum.at[1].raw);
    return sum;
  }

  HWY_INLINE V maximum(const Input& tile) const {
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

  HWY_INLINE void load(Role role, VectorsInMemory& input) const {
    input = in_memory(role);
    ahead_[1] = next_chunk(role, input, 2);
    if (role != kDY) ahead_[0] = ahead_[1];
  }
  HWY_INLINE void store(Role /*role*/, VectorsInMemory& /*input*/) const {}

 private:
  // What to prefetch at every `period`-th slot. Across rows, neighbouring groups share cache lines,
  // so each starts at another slot.
  HWY_INLINE VectorsInMemory next_chunk(Role role, VectorsInMemory chunk, int period) const {
    const i64 next = begin_ + length_;
    const i64 jump = next < p_.columns.count
                         ? p_.column_offset(role, next) - p_.column_offset(role, begin_)
                         : slots_ * chunk.step;
    const i64 turn = p_.across ? rows_.first / kN % period : 0;
    return {chunk.first + jump + turn * chunk.step, chunk.step};
  }

  HWY_INLINE VectorsInMemory in_memory(Role role) const {
    const i64 offset = p_.row_offset(role, rows_.first) + p_.column_offset(role, begin_);
    return {static_cast<hwy::bfloat16_t*>(p_[role].data) + offset,
            p_.across ? p_.column_strides(role)[0] : kN};
  }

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
    // With constant indices only, the chains stay in registers.
    static_assert(N <= 2);
    Terms<V, N> even;
    even.at[0] = neutral;
    even.at[N - 1] = neutral;
    Terms<V, N> odd = even;
    const auto add = [&](Terms<V, N>& to, const Terms<V, N>& terms) TRUEATTN_BODY {
      to.at[0] = join(to.at[0], terms.at[0]);
      if constexpr (N == 2) to.at[1] = join(to.at[1], terms.at[1]);
    };
    const int paired = full_slots_ & ~1;
    const auto ahead = ahead_;
    for (int i = 0; i < paired; i += 2) {
      if constexpr (Direct) {
        hwy::Prefetch(ahead[0].first + i * ahead[0].step);
        hwy::Prefetch(ahead[1].first + i * ahead[1].step);
      }
      add(even, body(i));
      add(odd, body(i + 1));
    }
    for (int i = paired; !Direct && i < slots_; ++i) {
      const auto live = hn::FirstN(Tag<Real>(), i < full_slots_ ? kN : length_ % kN);
      Terms<V, N> terms = body(i);
      terms.at[0] = select(live, terms.at[0], neutral);
      terms.at[N - 1] = select(live, terms.at[N - 1], neutral);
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
  // The inputs of the next chunk, which are fetched while this one is reduced.
  mutable std::array<VectorsInMemory, 2> ahead_{};
};

}  // namespace trueattn::layers::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
