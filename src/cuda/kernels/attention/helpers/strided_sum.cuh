// Sums an array over some of its axes, in an order that follows from the shapes alone. Over no
// axis that is a copy, and over an empty one it writes zeros.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// A thread makes a piece of the result. With several ways, a block's threads form that many teams,
// each of which takes every ways-th term.
template <class Settings>
class StridedSum {
  static constexpr DType kSource = Settings::kSourceType, kResult = Settings::kResultType;
  static constexpr int kPiece = kPieceElements<kSource>;
  using Real = RealOf<kSource>;
  using Source = StoredOf<kSource>;
  using Axis = StridedSumParameters::Axis;

 public:
  TRUEATTN_DEVICE explicit StridedSum(const StridedSumParameters& parameters)
      : s_(parameters), team_size_(kHelperThreads / parameters.ways) {}

  TRUEATTN_DEVICE void run() {
    const int way = ptx::thread_index() / team_size_;
    const i64 piece = i64{ptx::block_index()} * team_size_ + ptx::thread_index() % team_size_;
    const bool exists = piece < s_.pieces;
    if (exists) {
      locate(piece);
      for (i64 n = 0; n < s_.outer_terms; ++n) add_terms(outer_source(n), way);
    }
    if (s_.ways > 1) join_ways(way);
    if (exists && way == 0) store();
  }

 private:
  TRUEATTN_DEVICE void advance(const Axis& axis, i64 index) {
    source_ += index * axis.source_stride;
    result_ += index * axis.result_stride;
    partial_ += index * axis.partial_stride;
  }

  TRUEATTN_DEVICE void locate(i64 piece) {
    const i64 across = ceil_div(s_.columns.size, kPiece);
    const i64 column = piece % across * kPiece;
    count_ = static_cast<int>(lesser<i64>(s_.columns.size - column, kPiece));
    advance(s_.columns, column);
    i64 rest = piece / across;
    for (int axis = 0; axis < s_.kept_axes; ++axis) {
      advance(s_.kept[axis], rest % s_.kept[axis].size);
      rest /= s_.kept[axis].size;
    }
  }

  TRUEATTN_DEVICE const Source* outer_source(i64 rest) const {
    const Source* source = static_cast<const Source*>(s_.source) + source_;
    for (int axis = 0; axis < s_.summed_axes; ++axis) {
      source += rest % s_.summed[axis].size * s_.summed[axis].source_stride;
      rest /= s_.summed[axis].size;
    }
    return source;
  }

  TRUEATTN_DEVICE void add(const Piece<kSource>& piece) {
    repeat<kPiece>([&](int i) { sum_[i] += widen<kSource>(piece[i]); });
  }

  TRUEATTN_DEVICE void add_terms(const Source* source, int way) {
    constexpr int kAtOnce = 4;
    const i64 step = s_.terms.source_stride * s_.ways;
    source += way * s_.terms.source_stride;
    i64 left = s_.terms.size - way;
    if (count_ == kPiece && is_contiguous_piece(source, s_.columns.source_stride) &&
        step % kPiece == 0) {
      for (; left > (kAtOnce - 1) * s_.ways; left -= kAtOnce * s_.ways, source += kAtOnce * step) {
        Piece<kSource> pieces[kAtOnce];
        repeat<kAtOnce>(
            [&](int n) { pieces[n] = ptx::load_global<Piece<kSource>>(source + n * step); });
        repeat<kAtOnce>([&](int n) { add(pieces[n]); });
      }
    }
    for (; left > 0; left -= s_.ways, source += step) {
      add(load_piece<kSource>(source, s_.columns.source_stride, count_));
    }
  }

  TRUEATTN_DEVICE void join_ways(int way) {
    const auto slot = [](int thread, int i) {
      return ptx::shared_base() + (i * kHelperThreads + thread) * static_cast<u32>(sizeof(Real));
    };
    const int thread = ptx::thread_index();
    for (int half = s_.ways / 2; half > 0; half /= 2) {
      if (way >= half && way < 2 * half) {
        repeat<kPiece>([&](int i) { ptx::store_shared(slot(thread, i), sum_[i]); });
      }
      ptx::sync_block();
      if (way >= half) continue;
      repeat<kPiece>(
          [&](int i) { sum_[i] += ptx::load_shared<Real>(slot(thread + half * team_size_, i)); });
    }
  }

  TRUEATTN_DEVICE void store() {
    constexpr DType kSum = sum_type(kSource);
    constexpr int kSumPiece = kPieceElements<kSum>;
    Real* const partial = static_cast<Real*>(s_.partial) + partial_;
    if (!s_.first) {
      repeat<kPiece / kSumPiece>([&](int n) {
        const auto earlier = load_piece<kSum>(partial + n * kSumPiece, 1, count_ - n * kSumPiece);
        repeat<kSumPiece>([&](int i) { sum_[n * kSumPiece + i] += earlier[i]; });
      });
    }
    if (s_.last) {
      store_elements<kResult>(static_cast<StoredOf<kResult>*>(s_.result) + result_,
                              s_.columns.result_stride, count_, sum_);
    } else {
      store_elements<kSum>(partial, 1, count_, sum_);
    }
  }

  const StridedSumParameters& s_;
  int team_size_;
  i64 source_ = 0, result_ = 0, partial_ = 0;
  int count_ = 0;
  Real sum_[kPiece] = {};
};

template <class Settings>
TRUEATTN_DEVICE void strided_sum(const StridedSumParameters& parameters) {
  StridedSum<Settings>(parameters).run();
}

}  // namespace trueattn::cuda
