// A step takes two vectors' worth of keys through all units of a bundle, so that memory is read
// nearly in order in either layout, and fetches later lines as it goes.
#include <bit>
#include <cstring>

#include "cpu/attention/few_rows.h"
#include "cpu/attention/key_lines.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "cpu/attention/few_rows.cc"
#include <hwy/foreach_target.h>

#include "cpu/attention/few_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {
namespace {

// A run is one vector's worth of keys whose lines are evenly spaced.
struct Step {
  std::array<const char*, 2> runs;
  i64 stride;  // In bytes.
  int keys;
};

// Memory is fastest read as a few long streams, which the products' own order is not. So while they
// work on one block of runs, the next is fetched in this many.
constexpr int kStreams = 4;

// Walks pieces of contiguous memory, one for each stream at a time, and stays on the last.
struct Fetcher {
  using Pieces = std::array<const char*, kStreams>;
  static constexpr int kBytes = kStreams * kCacheLine;  // Of one `fetch`.

  HWY_INLINE void fetch() {
#pragma GCC unroll 4
    for (const char* piece : *pieces) __builtin_prefetch(piece + offset, 0, 2);
    offset += kCacheLine;
    if (offset < piece_bytes) return;
    offset = 0;
    pieces += pieces != last;
  }

  const Pieces* pieces;
  const Pieces* last;
  i64 offset, piece_bytes;
};

// The runs of a stream.
template <int kRun>
class Runs {
 public:
  Runs(const KeyStream& keys, int most, int columns)
      : keys_(keys),
        lines_(keys.unit.by_key(keys.x)),
        line_bytes_(columns * size_of(keys.x.type)),
        count_(static_cast<int>(lesser<i64>(ceil_div(keys.count, kRun), most))) {
    const int keys_in_runs = lesser(keys.count, count_ * kRun);
    for_each_key_run(keys.unit, keys.x, keys.page_stride, {keys.first, keys_in_runs},
                     [&](int done, int count, i64 bytes) {
                       for (int run = (done + kRun - 1) / kRun; run * kRun < done + count; ++run) {
                         starts_[run] = lines_.first.data + bytes + (run * kRun - done) * stride();
                         is_even_[run] = lesser((run + 1) * kRun, keys_in_runs) <= done + count;
                       }
                     });
  }

  int count() const { return count_; }
  i64 stride() const { return lines_.token_bytes; }
  const char* start(int run, int unit) const { return starts_[run] + unit * lines_.head_bytes; }

  // The step of runs `run` and the next, up to `most` keys, which its reader takes in multiples of
  // `grain`. It gets a copy if they are uneven, or if it would pass the last key.
  HWY_INLINE Step step(int run, int unit, int most, int grain, char* staging) const {
    const int keys = lesser(lesser(keys_.count - run * kRun, 2 * kRun), most);
    const int second = keys > kRun ? run + 1 : run;
    if (is_even_[run] && is_even_[second] && keys % grain == 0)
      return {{start(run, unit), start(second, unit)}, stride(), keys};
    gather(run * kRun, keys, unit, staging);
    return {{staging, staging + i64{kRun} * line_bytes_}, line_bytes_, keys};
  }

  // For up to `most` runs from `first` on. An uneven run may have it fetch lines that nobody reads.
  Fetcher fetcher(int first, int most, int units, Fetcher::Pieces* pieces) const {
    const int each = static_cast<int>(ceil_div(lesser(most, count_ - first), kStreams));
    const i64 key_bytes = i64{line_bytes_} * (lines_.head_bytes == line_bytes_ ? units : 1);
    const int keys = stride() == key_bytes ? kRun : 1;  // In a piece.
    Fetcher::Pieces* end = pieces;
    for (int run = first; run < first + each; ++run) {
      for (int key = 0; key < kRun; key += keys, ++end) {
        for (int i = 0; i < kStreams; ++i)
          (*end)[i] = starts_[lesser(run + i * each, count_ - 1)] + key * stride();
      }
    }
    return {pieces, end - 1, 0, keys * key_bytes};
  }

 private:
  // A line of zeros completes the last pair. Scores past the last key are hidden, whatever they
  // are.
  HWY_NOINLINE void gather(int first, int count, int unit, char* to) const {
    const i64 head = unit * lines_.head_bytes;
    for_each_key_run(keys_.unit, keys_.x, keys_.page_stride, {keys_.first + first, count},
                     [&](int done, int run, i64 bytes) {
                       for (i64 j = 0; j < run; ++j) {
                         std::memcpy(to + (done + j) * line_bytes_,
                                     lines_.first.data + head + bytes + j * stride(), line_bytes_);
                       }
                     });
    if (count % 2 != 0) std::memset(to + i64{count} * line_bytes_, 0, line_bytes_);
  }

  const KeyStream& keys_;
  Lines lines_;
  int line_bytes_, count_;
  std::array<const char*, kMaxTileKeys / kRun> starts_{};
  std::array<bool, kMaxTileKeys / kRun> is_even_{};
};

template <class Format, class Stored>
class FewRows {
  using Real = typename Format::Real;
  using V = Vec<Real>;
  using Tile = FewRowsTile<Real>;
  static constexpr int kWidth = kLanes<Real>;
  static constexpr int kBlock = 16 / sizeof(Real);
  static constexpr int kMostRows = 4;
  static constexpr bool kWidens = sizeof(Stored) == 2 && Format::kDepth == 1;

 public:
  static void by_keys(const Tile& tile) {
    const int dim = tile.keys.unit.problem.dim;
    constexpr std::array kKernels = {dot<1>, dot<2>, dot<3>, dot<4>};
    for_each_step(tile, dim, kWidth,
                  [&](const Step& step, Fetcher& ahead, i64 row, int rows, int column) HWY_ATTR {
                    kKernels[rows - 1](step, ahead, dim, tile.left.from(row),
                                       tile.result.from(row, column));
                  });
  }

  static void by_values(const Tile& tile) {
    const int dim = tile.keys.unit.problem.v_dim;
    constexpr std::array kKernels = {weigh<1>, weigh<2>, weigh<3>, weigh<4>};
    for_each_step(tile, dim, Format::kDepth,
                  [&](const Step& step, Fetcher& ahead, i64 row, int rows, int column) HWY_ATTR {
                    kKernels[rows - 1](step, ahead, dim,
                                       tile.left.from(row, column / Format::kDepth),
                                       tile.result.from(row));
                  });
  }

 private:
  // Calls multiply(step, fetcher, first row, rows, first column of the scores).
  template <class Multiply>
  static HWY_INLINE void for_each_step(const Tile& tile, int dim, int grain,
                                       const Multiply& multiply) {
    constexpr int kBlockBytes = 1 << 14;
    const int units = static_cast<int>(tile.columns.size());
    const int run_bytes = kWidth * units * dim * static_cast<int>(sizeof(Stored));
    const int block = static_cast<int>(std::bit_floor(
        clamped<unsigned>(kBlockBytes / run_bytes, kStreams, kMaxTileKeys / kWidth)));
    const Runs<kWidth> runs(tile.keys, kMaxTileKeys, dim);
    const Runs<kWidth> next(tile.next, block, dim);
    std::array<Fetcher::Pieces, kMaxTileKeys / kStreams> pieces;
    Fetcher ahead{};
    for (int run = 0; run < runs.count(); run += 2) {
      if ((run & (block - 1)) == 0) {
        const bool is_last = run + block >= runs.count();
        ahead = is_last && next.count() > 0
                    ? next.fetcher(0, block, units, pieces.data())
                    : runs.fetcher(is_last ? run : run + block, block, units, pieces.data());
      }
      for (int unit = 0; unit < units; ++unit) {
        const int column = run * kWidth - tile.columns[unit].begin;
        if (column < 0 || column >= tile.columns[unit].keys) continue;
        const int seen = static_cast<int>(round_up(tile.columns[unit].keys - column, grain));
        const Step step = runs.step(run, unit, seen, grain, reinterpret_cast<char*>(tile.staging));
        for (int done = 0; done < tile.rows;) {
          const int left = tile.rows - done;
          const int rows =
              left > kMostRows && left < 2 * kMostRows ? left / 2 : lesser(left, kMostRows);
          multiply(step, ahead, i64{unit} * tile.rows + done, rows, column);
          done += rows;
        }
      }
    }
  }

  // One of the two 16-bit elements in each lane.
  static HWY_INLINE V widened(V pairs, int which) {
    const Tag<uint32_t> words;
    const auto bits = hn::BitCast(words, pairs);
    if constexpr (hwy::IsSame<Stored, hwy::bfloat16_t>()) {
      return hn::BitCast(Tag<Real>(), which == 0 ? hn::ShiftLeft<16>(bits)
                                                 : hn::And(bits, hn::Set(words, 0xffff0000U)));
    } else {
      const hn::Rebind<uint16_t, Tag<Real>> halves;
      std::array<Stored, kWidth> elements;
      hn::StoreU(hn::TruncateTo(halves, which == 0 ? bits : hn::ShiftRight<16>(bits)), halves,
                 reinterpret_cast<uint16_t*>(elements.data()));
      return load_as<Real>(elements.data());
    }
  }

  // A piece is 16 bytes of each key of a run, placed as `transpose_blocks` takes them.
  static HWY_INLINE Blocks<Real> load_piece(const char* from, i64 stride) {
    Blocks<Real> lines{};
#pragma GCC unroll 4
    for (int i = 0; i < kBlock; ++i) {
      const auto* bytes = reinterpret_cast<const u8*>(from + i * stride);
      lines[i] = hn::BitCast(Tag<Real>(), load_blocks(Tag<u8>(), bytes, kBlock * stride));
    }
    return lines;
  }

  static HWY_INLINE std::array<Blocks<Real>, 4> load_four_pieces(const char* from, i64 stride) {
    const auto halves = [&](int key, int half) HWY_ATTR {
      const auto* bytes = reinterpret_cast<const u8*>(from + key * stride) + half * sizeof(V) / 2;
      return hn::BitCast(Tag<Real>(),
                         load_blocks<sizeof(V) / 2>(Tag<u8>(), bytes, 2 * kBlock * stride));
    };
    std::array<Blocks<Real>, 4> pieces{};
#pragma GCC unroll 8
    for (int n = 0; n < 2 * kBlock; ++n) {
      const V even = halves(n / 2, n % 2);
      const V odd = halves(n / 2 + kBlock, n % 2);
      pieces[n % 2 * 2][n / 2] = hn::InterleaveEvenBlocks(Tag<Real>(), even, odd);
      pieces[n % 2 * 2 + 1][n / 2] = hn::InterleaveOddBlocks(Tag<Real>(), even, odd);
    }
    return pieces;
  }

  // Transposes 16 bytes of each key in registers, so that keys lie in the lanes.
  template <int kRows>
  static HWY_NOINLINE void dot(const Step& step, Fetcher& fetcher, int dim, Matrix<Real> q,
                               Matrix<Real> scores) {
    constexpr int kCells = kWidens ? 2 : 1;
    std::array<std::array<V, kRows>, 2> sums{};
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRows; ++i) sums[i % 2][i / 2] = splat<Real>(0);
    const i64 stride = step.stride;
    Fetcher ahead = fetcher;
    const int pieces = dim * static_cast<int>(sizeof(Stored)) / 16;
    const std::array runs = step.runs;
    const auto add_piece = [&](int run, int piece, const Blocks<Real>& lines) HWY_ATTR
        __attribute__((always_inline)) {
      const Blocks<Real> columns = transpose_blocks<Real>(lines);
#pragma GCC unroll 8
      for (int cell = 0; cell < kBlock * kCells; ++cell) {
        V keys = columns[cell / kCells];
        if constexpr (kWidens) keys = widened(keys, cell % 2);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const V factor = splat(q[row][i64{piece} * kBlock * kCells + cell]);
          sums[run][row] = Format::multiply_add(factor, keys, sums[run][row]);
        }
      }
    };
    const auto fetch_for = [&](int bytes) HWY_ATTR __attribute__((always_inline)) {
#pragma GCC unroll 4
      for (int done = 0; done < bytes; done += Fetcher::kBytes) ahead.fetch();
    };
    const bool has_second = step.keys > kWidth;
    int first = 0;
    // Keys that lie a power of two apart share few sets of the cache. Those cannot hold 16 lines,
    // so wide vectors read each line once.
    if constexpr (sizeof(V) == kCacheLine) {
      const auto add_line = [&](int run) HWY_ATTR __attribute__((always_inline)) {
        const auto lines = load_four_pieces(runs[run] + i64{first} * 16, stride);
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          fetch_for(kWidth * 16);
          add_piece(run, first + i, lines[i]);
        }
      };
      for (; first + 4 <= pieces; first += 4) {
        add_line(0);
        if (has_second) add_line(1);
      }
    }
    // Narrow ones keep the two runs a line apart.
    const int lag = stride % 4096 == 0 && first < pieces ? kCacheLine / 16 : 0;
    for (int piece = first; piece < pieces + lag; ++piece) {
      fetch_for(2 * kWidth * 16);
      if (piece < pieces) add_piece(0, piece, load_piece(runs[0] + i64{piece} * 16, stride));
      if (has_second && piece >= first + lag)
        add_piece(1, piece - lag, load_piece(runs[1] + i64{piece - lag} * 16, stride));
    }
    fetcher = ahead;
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kRows; ++i)
      store_as<Real>(sums[i % 2][i / 2], scores[i / 2] + i % 2 * kWidth);
  }

  template <int kRows, int kVectors>
  static HWY_INLINE void weigh_panel(const Step& step, Fetcher& fetcher, int column,
                                     Matrix<Real> weights, Matrix<Real> result) {
    constexpr int kVectorBytes = kWidth * sizeof(Stored);
    constexpr int kCellBytes = Format::kDepth * kVectors * kVectorBytes;
    std::array<V, size_t{kRows} * kVectors> sums{};
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      sums[i] = load_as<Real>(result[i / kVectors] + column + i % kVectors * kWidth);
    const i64 stride = step.stride;
    Fetcher ahead = fetcher;
    for (int run = 0; run < 2; ++run) {
      const char* line = step.runs[run] + column * sizeof(Stored);
      const int run_cells = cells<Format>(clamped(step.keys - run * kWidth, 0, kWidth));
#pragma GCC unroll 2
      for (int cell = 0; cell < run_cells; ++cell, ++weights.data) {
        if (cell % greater(Fetcher::kBytes / kCellBytes, 1) == 0) ahead.fetch();
        std::array<V, kRows> factors{};
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) factors[row] = splat(*weights[row]);
#pragma GCC unroll 8
        for (int j = 0; j < kVectors; ++j) {
          const V values =
              load_cells_across<Format>(reinterpret_cast<const Stored*>(line) + j * kWidth, stride);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row) {
            V& sum = sums[row * kVectors + j];
            sum = Format::multiply_add(factors[row], values, sum);
          }
        }
        line += Format::kDepth * stride;
      }
    }
    fetcher = ahead;
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i)
      store_as<Real>(sums[i], result[i / kVectors] + column + i % kVectors * kWidth);
  }

  template <int kRows>
  static HWY_NOINLINE void weigh(const Step& step, Fetcher& fetcher, int dim, Matrix<Real> weights,
                                 Matrix<Real> result) {
    // Beside the sums, registers hold a weight for each row and a vector of values.
    constexpr int kVectors = kRegisters == 32 ? 4 : kRows == 1 ? 8 : kRows < 4 ? 4 : 2;
    int column = 0;
    for (; column + kVectors * kWidth <= dim; column += kVectors * kWidth)
      weigh_panel<kRows, kVectors>(step, fetcher, column, weights, result);
    for (; kVectors > 2 && column + 2 * kWidth <= dim; column += 2 * kWidth)
      weigh_panel<kRows, 2>(step, fetcher, column, weights, result);
    if (column < dim) weigh_panel<kRows, 1>(step, fetcher, column, weights, result);
  }
};

// Calls visit(FewRows{}) for the type of the keys.
template <class Format, class Visit>
void with_kernels(DType type, const Visit& visit) {
  using Real = typename Format::Real;
  if constexpr (kCompiledHere<Format>) {
    if constexpr (sizeof(Real) == 4) {
      if (type == DType::kBFloat16) return visit(FewRows<Format, hwy::bfloat16_t>{});
    }
    if constexpr (sizeof(Real) == 4 && Format::kDepth == 1) {
      if (type == DType::kFloat16) return visit(FewRows<Format, hwy::float16_t>{});
    }
    if constexpr (Format::kDepth == 1) visit(FewRows<Format, Real>{});
  }
}

}  // namespace

template <class Format>
void multiply_by_keys(const FewRowsTile<typename Format::Real>& tile) {
  with_kernels<Format>(tile.keys.x.type, [&]<class Kernels>(Kernels) { Kernels::by_keys(tile); });
}

template <class Format>
void multiply_by_values(const FewRowsTile<typename Format::Real>& tile) {
  with_kernels<Format>(tile.keys.x.type, [&]<class Kernels>(Kernels) { Kernels::by_values(tile); });
}

#define INSTANTIATE(Format)                                                 \
  template void multiply_by_keys<Format>(const FewRowsTile<Format::Real>&); \
  template void multiply_by_values<Format>(const FewRowsTile<Format::Real>&)
INSTANTIATE(PlainFormat<float>);
INSTANTIATE(PlainFormat<double>);
INSTANTIATE(PairFormat);
#undef INSTANTIATE

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
