// The row shape on a GPU: a team of threads holds a chunk in its registers.
#pragma once

#include "cuda/kernels/layers/launch.h"
#include "cuda/kernels/layers/numbers.cuh"

namespace trueattn::layers::gpu {

#include "formulas/layers/programs.inl"

using cuda::kLayerThreads;
using cuda::kPack;
using cuda::kWarpSize;

// One thread's share of a chunk: slot i is column `first + i / kPack * far + i % kPack * near`.
template <DType Type>
class RowChunk {
 public:
  using Real = typename RealOf<Type>::type;
  using V = Real;
  static constexpr int kSlots = cuda::tile_slots(Type);
  using Tile = V[kSlots];
  using Input = Tile;

  // A team past the last row repeats it with no live slot, for the sake of the barriers.
  TRUEATTN_DEVICE RowChunk(const cuda::RowLaunch& launch, i64 row, int member, i64 chunk)
      : launch_(launch),
        p_(launch.problem),
        row_(lesser(row, p_.rows.count - 1)),
        begin_(chunk * p_.chunk_length),
        length_(p_.length_of(chunk)),
        first_(launch.packs ? member * kPack : member),
        near_(launch.packs ? 1 : 1 << launch.team_shift),
        far_(kPack << launch.team_shift),
        records_(member == 0 && row == row_) {
    const int ahead = row == row_ ? greater(length_ - first_, 0) : 0;
    live_ = launch.packs ? ((ahead + far_ - 1) / kPack >> launch.team_shift) * kPack
                         : (ahead + near_ - 1) >> launch.team_shift;
  }

  TRUEATTN_DEVICE int length() const { return length_; }
  TRUEATTN_DEVICE bool records() const { return records_; }
  TRUEATTN_DEVICE bool repeats_columns() const { return false; }

  template <class Body>
  TRUEATTN_DEVICE void each(const Body& body) const {
#pragma unroll
    for (int i = 0; i < kSlots; ++i) body(i);
  }

  template <class Body>
  TRUEATTN_DEVICE void produce(Role /*role*/, Tile& a, const Body& body) const {
    each([&](int i) { a[i] = body(i, a[i]); });
  }

  template <class Body>
  TRUEATTN_DEVICE void produce(Role /*role*/, Tile& a, const Tile& b, const Body& body) const {
    each([&](int i) { a[i] = body(i, a[i], b[i]); });
  }

  template <int N, class Body>
  TRUEATTN_DEVICE Terms<V, N> sums(const Body& body) const {
    Terms<V, N> sum{};
    each([&](int i) {
      const Terms<V, N> terms = body(i);
      if (i < live_) sum = sum + terms;
    });
    return reduce(sum, [](V a, V b) { return a + b; });
  }

  TRUEATTN_DEVICE V maximum(const Tile& tile) const {
    V max = lowest<V>();
    each([&](int i) { max = i < live_ ? larger(max, tile[i]) : max; });
    return reduce(Terms<V, 1>{{max}}, [](V a, V b) { return larger(a, b); }).at[0];
  }

  template <class Body>
  TRUEATTN_DEVICE V per_row(const Body& body) const {
    return body(row_);
  }

  TRUEATTN_DEVICE V read(Role role, i64 field = 0) const {
    return load_number<V>(p_[role], p_.row_offset(role, row_, field));
  }

  TRUEATTN_DEVICE void write(Role role, V value, i64 field = 0) const {
    store_number(p_[role], p_.row_offset(role, row_, field), value);
  }

  // The answer guards barriers, so the teams of a block must agree on it.
  TRUEATTN_DEVICE bool holds_class() const {
    if (1 << launch_.team_shift < kLayerThreads) return true;
    const i64 column = class_of(p_, row_) - begin_;
    return column >= 0 && column < length_;
  }

  TRUEATTN_DEVICE void one_hot(Tile& tile) const {
    const int column = static_cast<int>(clamped<i64>(class_of(p_, row_) - begin_, -1, length_));
    each([&](int i) { tile[i] = place(i) == column ? 1 : 0; });
  }

  TRUEATTN_DEVICE void load(Role role, Tile& tile, int field = 0) const {
    const Array& array = p_[role];
    const i64 base = p_.row_offset(role, row_, field);
    each([&](int i) { tile[i] = 0; });
    if (is_packed(role)) {
      each_pack(role, base, [&](int i, const char* address) { load_pack(address, &tile[i]); });
    } else if (p_.columns.rank == 1 && array.type == Type) {
      each_strided(role, base,
                   [&](int i, i64 at) { tile[i] = load_element<Type, V>(array.data, at); });
    } else if (p_.columns.rank == 1 && array.type == kSumType) {
      each_strided(role, base,
                   [&](int i, i64 at) { tile[i] = load_element<kSumType, V>(array.data, at); });
    } else {
      each_rolled(role, base, tile, [&](V& slot, i64 at) { slot = load_number<V>(array, at); });
    }
  }

  TRUEATTN_DEVICE void store(Role role, Tile& tile) const {
    const Array& array = p_[role];
    const i64 base = p_.row_offset(role, row_);
    if (is_packed(role)) {
      each_pack(role, base, [&](int i, char* address) { store_pack(address, &tile[i]); });
    } else if (p_.columns.rank == 1 && array.type == Type) {
      each_strided(role, base,
                   [&](int i, i64 at) { store_element<Type>(array.data, at, tile[i]); });
    } else {
      each_rolled(role, base, tile, [&](V& slot, i64 at) { store_number(array, at, slot); });
    }
  }

 private:
  static constexpr DType kSumType = sum_type(Type);
  static constexpr int kPerAccess = 16 / size_of(Type);

  TRUEATTN_DEVICE int place(int i) const { return first_ + i / kPack * far_ + i % kPack * near_; }
  TRUEATTN_DEVICE bool is_packed(Role role) const {
    return (launch_.packed_roles >> role & 1) != 0;
  }

  template <class Body>
  TRUEATTN_DEVICE void each_pack(Role role, i64 base, const Body& body) const {
#pragma unroll
    for (int i = 0; i < kSlots; i += kPack) {
      if (i >= live_) continue;
      const i64 offset = base + p_.column_offset(role, begin_ + place(i));
      body(i, static_cast<char*>(p_[role].data) + offset * size_of(Type));
    }
  }

  template <class Body>
  TRUEATTN_DEVICE void each_strided(Role role, i64 base, const Body& body) const {
    const i64 stride = p_.column_strides(role)[0];
    const i64 start = base + begin_ * stride;
    each([&](int i) {
      if (i < live_) body(i, start + place(i) * stride);
    });
  }

  // For any type and axes, in little code. Registers cannot be indexed, so the tile is rotated.
  template <class Body>
  TRUEATTN_DEVICE void each_rolled(Role role, i64 base, Tile& tile, const Body& body) const {
#pragma unroll 1
    for (int i = 0; i < kSlots; ++i) {
      V slot = tile[0];
      if (i < live_) body(slot, base + p_.column_offset(role, begin_ + place(i)));
      each([&](int j) { tile[j] = j + 1 < kSlots ? tile[(j + 1) % kSlots] : slot; });
    }
  }

  TRUEATTN_DEVICE static void load_pack(const char* address, V* to) {
    if constexpr (size_of(Type) == 2) {
      const auto pairs = ptx::load_global<cuda::Packed<u32, 4>>(address);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        to[i] =
            i % 2 == 0 ? ptx::unpack_low<Type>(pairs[i / 2]) : ptx::unpack_high<Type>(pairs[i / 2]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kPack; i += kPerAccess) {
        const auto values = ptx::load_global<cuda::Packed<V, kPerAccess>>(address + i * sizeof(V));
#pragma unroll
        for (int j = 0; j < kPerAccess; ++j) to[i + j] = values[j];
      }
    }
  }

  TRUEATTN_DEVICE static void store_pack(char* address, const V* from) {
    if constexpr (size_of(Type) == 2) {
      cuda::Packed<u32, 4> pairs;
#pragma unroll
      for (int i = 0; i < kPack; i += 2) pairs[i / 2] = ptx::pack<Type>(from[i], from[i + 1]);
      ptx::store_global(address, pairs);
    } else {
#pragma unroll
      for (int i = 0; i < kPack; i += kPerAccess) {
        cuda::Packed<V, kPerAccess> values;
#pragma unroll
        for (int j = 0; j < kPerAccess; ++j) values[j] = from[i + j];
        ptx::store_global(address + i * sizeof(V), values);
      }
    }
  }

  // Gives every member the same bits: shuffles within a warp, then shared memory between warps.
  template <int N, class Join>
  TRUEATTN_DEVICE Terms<V, N> reduce(Terms<V, N> values, const Join& join) const {
    static_assert(N <= cuda::kMaxReduced);
    const int span = 1 << (launch_.member_shift + launch_.team_shift);
    int apart = 1 << launch_.member_shift;
    for (; apart < lesser(span, kWarpSize); apart *= 2) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        values.at[n] = join(values.at[n], ptx::shuffle_xor(values.at[n], apart));
      }
    }
    if (apart == span) return values;

    const auto cell = [](int n, int thread) {
      return ptx::shared_base() + static_cast<u32>((n * kLayerThreads + thread) * sizeof(V));
    };
    const int thread = ptx::thread_index();
#pragma unroll
    for (int n = 0; n < N; ++n) ptx::store_shared(cell(n, thread), values.at[n]);
    ptx::sync_block();
    const int first = thread & ~(span - apart);
    for (int step = 0; step < span; step += apart) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const V other = ptx::load_shared<V>(cell(n, first + step));
        values.at[n] = step == 0 ? other : join(values.at[n], other);
      }
    }
    ptx::sync_block();
    return values;
  }

  const cuda::RowLaunch& launch_;
  const RowProblem& p_;
  i64 row_, begin_;
  int length_, first_, near_, far_, live_ = 0;
  bool records_;
};

// A thread's row and its place in that row's team.
template <DType Type>
struct RowTask {
  static constexpr int kMaxGroups = 1;

  TRUEATTN_DEVICE RowTask(const cuda::RowLaunch& launch, i64 row_block) : launch(launch) {
    const int thread = ptx::thread_index();
    const int block_rows = kLayerThreads >> launch.team_shift;
    member = thread >> launch.member_shift & ((1 << launch.team_shift) - 1);
    row = row_block * block_rows +
          (launch.member_shift > 0 ? thread & (block_rows - 1) : thread >> launch.team_shift);
  }

  TRUEATTN_DEVICE int groups() const { return 1; }
  TRUEATTN_DEVICE RowChunk<Type> at(int /*group*/, i64 chunk) const {
    return {launch, row, member, chunk};
  }

  const cuda::RowLaunch& launch;
  i64 row;
  int member;
};

}  // namespace trueattn::layers::gpu

namespace trueattn::cuda {

template <class Settings>
TRUEATTN_DEVICE void layer_rows(const RowLaunch& launch) {
  namespace gpu = layers::gpu;
  constexpr auto kProgram = static_cast<layers::RowProgramId>(Settings::kProgram);
  const u32 block = ptx::block_index();
  const u32 part = block / static_cast<u32>(launch.row_blocks);
  const gpu::RowTask<Settings::kType> task(launch, block - part * launch.row_blocks);
  auto layer = gpu::make_program<kProgram, gpu::RowChunk<Settings::kType>>(launch.problem);
  gpu::RowDriver<decltype(layer), decltype(task)>(layer, task, launch.phase, part).run();
}

}  // namespace trueattn::cuda
