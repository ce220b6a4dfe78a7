// Matrices in shared memory, and their way in from global memory.
#pragma once

#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// A matrix in global memory. What lies outside `rows` x `columns` is never read and counts as zero.
template <DType Type>
struct GlobalMatrix {
  const StoredOf<Type>* data;
  i64 row_stride, column_stride;
  int rows, columns;

  TRUEATTN_DEVICE GlobalMatrix from(int row, int column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, rows - row,
            columns - column};
  }
};

// Stored as panels of 128 or 64 bytes a row. A row's 16-byte pieces are permuted by the row's
// index, so that eight rows of one column of pieces lie in different banks.
template <DType ElementType, int Rows, int Columns>
struct SharedTile {
  static constexpr DType kType = ElementType;
  static constexpr int kRows = Rows, kColumns = Columns;
  static constexpr u32 kElementBytes = size_of(kType);
  static constexpr u32 kPanelBytes = Columns * kElementBytes % 128 == 0 ? 128 : 64;
  static constexpr int kPanelColumns = kPanelBytes / kElementBytes;
  static constexpr int kPiece = kPieceElements<kType>;
  static_assert(Rows % 8 == 0 && Columns % kPanelColumns == 0);

  u32 base;

  // Of element (row + lane_row, column + lane_column). `row` is a multiple of 8, and the two parts
  // of the column share no bit: then constant parts mostly become an instruction's offset.
  TRUEATTN_DEVICE u32 address(u32 row, u32 column, u32 lane_row, u32 lane_column) const {
    const u32 permutation = lane_row * kPanelBytes / 128 % (kPanelBytes / 16) * 16;
    const u32 lane_part = lane_row * kPanelBytes + (lane_column * kElementBytes ^ permutation);
    const u32 byte = column * kElementBytes;
    return base + (lane_part ^ byte % kPanelBytes) +
           (byte / kPanelBytes * Rows + row) * kPanelBytes;
  }

  // All Threads start to copy the matrix's top left corner; the caller commits and waits. With
  // Vectors, its rows are contiguous and start on 16 bytes.
  template <int Threads, bool Vectors>
  TRUEATTN_DEVICE void copy(const GlobalMatrix<kType>& from) const {
    const bool vectors = Vectors || (is_contiguous_piece(from.data, from.column_stride) &&
                                     from.row_stride % kPiece == 0);
    if (vectors && from.rows >= Rows && from.columns >= Columns - kPanelColumns) {
      copy_whole_rows<Threads>(from);
      return;
    }
    copy_rows<Threads, Vectors>(
        [&](int row) { return row < from.rows ? from.data + row * from.row_stride : nullptr; },
        from.column_stride, from.columns);
  }

  // The same for rows anywhere. `row_address(row)` is null for a row of zeros.
  template <int Threads, bool Vectors, class RowAddress>
  TRUEATTN_DEVICE void copy_rows(RowAddress row_address, i64 column_stride, int columns) const {
    constexpr u32 kAcross = Columns / kPiece;
#pragma unroll 1
    for (u32 n = ptx::thread_index(); n < Rows * kAcross; n += Threads) {
      const auto column = static_cast<int>(n % kAcross * kPiece);
      const u32 to = address(0, column, n / kAcross, 0);
      const StoredOf<kType>* from = row_address(static_cast<int>(n / kAcross));
      const int count = lesser(columns - column, kPiece);
      if (from == nullptr || count <= 0) {
        ptx::store_shared(to, Packed<u32, 4>{});
      } else if (Vectors || is_contiguous_piece(from, column_stride)) {
        ptx::copy_async<kPieceBytes>(to, from + column, count * kElementBytes);
      } else {
        ptx::store_shared(to,
                          gather_piece<kType>(from + column * column_stride, column_stride, count));
      }
    }
  }

  // A warp's fragment, whose corner is at a multiple of 16.
  template <class F>
  TRUEATTN_DEVICE void store(const F& from, int first_row, int first_column) const {
    repeat<F::kRowSlots>([&](int r) {
      repeat<F::kColumns / 8>([&](int n) {
        const u32 to = pair_address<F>(first_row + F::row_step(r), first_column + n * 8);
        if constexpr (kElementBytes == 2) {
          ptx::store_shared(to, from.template packed<kType>(r, n));
        } else {
          ptx::store_shared(to,
                            Packed<StoredOf<kType>, 2>{{from.at(r, 2 * n), from.at(r, 2 * n + 1)}});
        }
      });
    });
  }

  // A tile of eight rows repeats downwards.
  template <class F>
  TRUEATTN_DEVICE F load(int first_row, int first_column) const {
    F result;
    const auto row_of = [&](int r) { return Rows == 8 ? 0 : first_row + F::row_step(r); };
    if constexpr (kElementBytes == 2) {
      const int lane = ptx::lane_index();
      repeat<F::kRows / 16>([&](int m) {
        repeat<F::kColumns / 16>([&](int n) {
          u32 pairs[4];
          ptx::load_matrices(pairs, address(row_of(2 * m), first_column + n * 16,
                                            lane % lesser(Rows, 16), lane / 16 * 8));
          repeat<4>([&](int i) {
            result.at(2 * m + i % 2, 4 * n + i / 2 * 2) = ptx::unpack_low<kType>(pairs[i]);
            result.at(2 * m + i % 2, 4 * n + i / 2 * 2 + 1) = ptx::unpack_high<kType>(pairs[i]);
          });
        });
      });
    } else {
      repeat<F::kRowSlots>([&](int r) {
        repeat<F::kColumns / 8>([&](int n) {
          const auto two = ptx::load_shared<Packed<StoredOf<kType>, 2>>(
              pair_address<F>(row_of(r), first_column + n * 8));
          result.at(r, 2 * n) = two[0];
          result.at(r, 2 * n + 1) = two[1];
        });
      });
    }
    return result;
  }

 private:
  template <class F>
  TRUEATTN_DEVICE u32 pair_address(int row, int column) const {
    return address(row, column, F::lane_row(), F::lane_column());
  }

  // The usual case: every row is there, and only the last panel may be short.
  template <int Threads>
  TRUEATTN_DEVICE void copy_whole_rows(const GlobalMatrix<kType>& from) const {
    constexpr int kAcross = kPanelColumns / kPiece;
    constexpr int kRowsAtOnce = lesser(Threads / kAcross, Rows);
    static_assert(Rows % kRowsAtOnce == 0);
    const u32 thread = ptx::thread_index();
    if (kRowsAtOnce * kAcross < Threads && thread >= kRowsAtOnce * kAcross) return;
    const auto row = static_cast<int>(thread / kAcross);
    const auto column = static_cast<int>(thread % kAcross * kPiece);
    const int last_count = clamped(from.columns - (Columns - kPanelColumns) - column, 0, kPiece);
    const StoredOf<kType>* source = from.data + row * from.row_stride + column;
    repeat<Rows / kRowsAtOnce>([&](int pass) {
      const int down = pass * kRowsAtOnce;
      repeat<Columns / kPanelColumns>([&](int panel) {
        const int across = panel * kPanelColumns;
        const int count = across + kPanelColumns == Columns ? last_count : kPiece;
        ptx::copy_async<kPieceBytes>(address(down / 8 * 8, across, row + down % 8, column),
                                     source + across, count * kElementBytes);
      });
      source += kRowsAtOnce * from.row_stride;
    });
  }
};

// The block's earlier copies have landed, and everyone is done with what came before.
TRUEATTN_DEVICE void finish_copies() {
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  ptx::sync_block();
}

// A value that a block keeps in shared memory, since its main loop has no registers to spare. The
// assembler drops the loads of members that go unused.
template <class T>
struct SharedValue {
  static constexpr int kWords = sizeof(T) / sizeof(u64);
  struct Words {
    u64 at[kWords];
  };

  u32 address;

  TRUEATTN_DEVICE void store(const T& value) const {
    const auto words = bits_as<Words>(value);
    repeat<kWords>([&](int i) { ptx::store_shared(address + 8 * i, words.at[i]); });
  }

  TRUEATTN_DEVICE T load() const {
    Words words;
    repeat<kWords>([&](int i) { words.at[i] = ptx::load_shared<u64>(address + 8 * i); });
    return bits_as<T>(words);
  }
};

}  // namespace trueattn::cuda
