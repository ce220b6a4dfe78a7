// What both passes do to a warp's fragment of scores, with their operands in shared memory.
#pragma once

#include "cuda/kernels/attention/hopper/tile_bits.cuh"
#include "cuda/kernels/attention/hopper/tile_scheduler.cuh"
#include "cuda/kernels/attention/scores.cuh"

namespace trueattn::cuda::hopper {

constexpr int kWarpRows = 16;

template <int Columns, bool Transposed = false>
using WarpFragment = Fragment<float, kWarpRows, Columns, Transposed>;

template <class Settings, bool Statistics>
TRUEATTN_DEVICE constexpr Shape shape_of() {
  return {Settings::kDim,
          Settings::kVDim,
          Settings::kQueries,
          Settings::kKeys,
          Settings::kOwnStages,
          Settings::kStages,
          Settings::kBias ? size_of(Settings::kBiasType) : 0,
          Settings::kBiasByQuery,
          Settings::kDropout,
          TileBits<Settings>::kMaskRows,
          QueryInfo<Settings, Settings::kQueries, Statistics>::layout().bytes};
}

// Copies of some of a fragment's columns cost nothing, as they only rename registers.
template <int Part, int Columns, bool Transposed>
TRUEATTN_DEVICE WarpFragment<Part, Transposed> columns_of(
    const WarpFragment<Columns, Transposed>& whole, int first) {
  WarpFragment<Part, Transposed> part;
  repeat<Part / 2>(
      [&](int i) { part.tile[0][i / 4][i % 4] = whole.tile[0][first / 8 + i / 4][i % 4]; });
  return part;
}

// A fragment rounded to 16 bits, as the left side of an MMA.
template <DType Type, int Columns>
struct RegisterOperand {
  u32 step[Columns / 16][4];

  template <int Part, bool Transposed>
  TRUEATTN_DEVICE void set(const WarpFragment<Part, Transposed>& from, int first = 0) {
    repeat<Part / 4>(
        [&](int i) { step[first / 16 + i / 4][i % 4] = from.template packed<Type>(i % 2, i / 2); });
  }
};

// A warp's strip of a [query][key] tile: 16 queries from `first` on, or 16 keys if the warp works
// Transposed. It moves in squares of 16 x 16. A tile of one row stands for all queries.
template <class Tile, DType Type, bool Transposed>
class Strip {
 public:
  using Square = WarpFragment<16, Transposed>;

  TRUEATTN_DEVICE Strip(Tile tile, int first) : tile_(tile), first_(first) {}

  // The square at this column of the warp's fragment.
  TRUEATTN_DEVICE Square load(int column) const {
    Square square;
    if constexpr (size_of(Type) == 2) {
      u32 pairs[4];
      ptx::load_matrices<Transposed>(pairs, moved(matrix_row(), 0, column));
      repeat<4>([&](int i) {
        square.at(i % 2, i / 2 * 2) = ptx::unpack_low<Type>(pairs[i]);
        square.at(i % 2, i / 2 * 2 + 1) = ptx::unpack_high<Type>(pairs[i]);
      });
    } else {
      repeat<4>([&](int i) {
        const auto at = [&](int next) {
          const u32 corner = address(Square::lane_row(), Square::lane_column() + next);
          return moved(corner, i % 2 * 8, column + i / 2 * 8);
        };
        Packed<float, 2> two;
        if constexpr (Transposed) {
          two = {{ptx::load_shared<float>(at(0)), ptx::load_shared<float>(at(1))}};
        } else {
          two = ptx::load_shared<Packed<float, 2>>(at(0));
        }
        square.at(i % 2, i / 2 * 2) = two[0];
        square.at(i % 2, i / 2 * 2 + 1) = two[1];
      });
    }
    return square;
  }

  template <int Columns>
  TRUEATTN_DEVICE void store(const RegisterOperand<Type, Columns>& from, int column = 0) const {
    repeat<Columns / 16>([&](int i) {
      ptx::store_matrices<Transposed>(moved(matrix_row(), 0, column + i * 16), from.step[i]);
    });
  }

 private:
  static constexpr int kQueryStep = Tile::kRows > 1 ? 1 : 0;

  // These take the fragment's rows and columns.
  TRUEATTN_DEVICE u32 address(int row, int column) const {
    return Transposed ? tile_.address(column * kQueryStep, first_ + row)
                      : tile_.address((first_ + row) * kQueryStep, column);
  }
  TRUEATTN_DEVICE static u32 moved(u32 from, int rows, int columns) {
    return Transposed ? Tile::moved(from, columns * kQueryStep, rows)
                      : Tile::moved(from, rows * kQueryStep, columns);
  }

  // What this lane names for a matrix instruction on the first square.
  TRUEATTN_DEVICE u32 matrix_row() const {
    const int lane = ptx::lane_index();
    return Transposed ? address(lane & 8, lane / 16 * 8 + lane % 8)
                      : address(lane % 16, lane / 16 * 8);
  }

  Tile tile_;
  int first_;
};

template <class Settings>
using BiasTile = PanelTile<Settings::kBiasByQuery ? Settings::kQueries : 1, Settings::kKeys,
                           size_of(Settings::kBiasType)>;

// A corner of a fragment of scores, within its tile.
struct Corner {
  int query, key;
};

// The FragmentPlace of a fragment in the tile that starts at `origin`. It copies the schedule,
// since a reference to it costs the main loop registers.
template <class Settings, class Info, class Reader>
TRUEATTN_DEVICE auto place_of(const Problem& p, Info info, TileBits<Settings> bits, Reader schedule,
                              int head, Corner origin, Corner at) {
  return fragment_place<true>(
      info, at.query, origin.key + at.key, [&p, schedule] { return schedule.entry(p); },
      [=](int row) {
        return HeadAndQuery{head, origin.query + row};
      },
      [=](int row, int word) { return bits.mask(row, at.key / 32 + word); });
}

template <class F, class Info, class Bits, class Body>
TRUEATTN_DEVICE void draw_dropout(const Problem& p, Info info, Bits bits, Corner at, Body body) {
  cuda::draw_dropout<F>(
      p.keep_threshold, [&](int q) { return info.words(at.query + F::query(q)); },
      [&](int k) { return bits.dropout(at.key + F::key(k)); }, body);
}

}  // namespace trueattn::cuda::hopper
