// Fragments' way into and out of DqAccumulator, and the kernel that rounds the sums to d_q.
#pragma once

#include "cuda/kernels/attention/arguments.h"
#include "cuda/kernels/attention/d_q_layout.h"
#include "cuda/kernels/tiles/fragment_store.cuh"
#include "formulas/attention/visibility.h"

namespace trueattn::cuda {

// A warp's fragment of a block of DqAccumulator.
template <class F>
class DqAccumulatorPart {
 public:
  using Real = typename F::Real;

  // `strip` holds the fragment's first row. Of its rows, `rows` are queries.
  TRUEATTN_DEVICE DqAccumulatorPart(Real* strip, int block_columns, int first_column, int rows)
      : corner_(strip + first_column * DqAccumulator::kStrip + ptx::lane_index() * 4),
        strip_size_(block_columns * DqAccumulator::kStrip),
        rows_(rows) {}

  TRUEATTN_DEVICE F load_if(bool written) const {
    F part;
    part.clear();
    if (!written) return part;
    for_each_vector(part, [](const Real* address, Real* values) {
      const auto vector = ptx::load_from_l2<Vector>(address);
      repeat<kWidth>([&](int i) { values[i] = vector[i]; });
    });
    return part;
  }

  TRUEATTN_DEVICE void store(F& part) const {
    for_each_vector(part, [](Real* address, const Real* values) {
      Vector vector;
      repeat<kWidth>([&](int i) { vector[i] = values[i]; });
      ptx::store_global(address, vector);
    });
  }

 private:
  static constexpr int kWidth = 16 / sizeof(Real);
  using Vector = Packed<Real, kWidth>;

  template <class Body>
  TRUEATTN_DEVICE void for_each_vector(F& part, Body body) const {
    repeat<F::kRows / 16>([&](int m) {
      if (m * 16 >= rows_) return;
      repeat<F::kColumns / 8>([&](int n) {
        repeat<4 / kWidth>([&](int v) {
          body(corner_ + m * strip_size_ + n * 4 * kWarpSize + v * kWidth,
               part.tile[m][n] + v * kWidth);
        });
      });
    });
  }

  Real* corner_;
  int strip_size_, rows_;
};

// Scales a warp's fragment of dQ, zeroes its padding and stores it.
template <DType Type, bool Vectors, class F>
TRUEATTN_DEVICE void store_query_gradient(F& part, const Problem& p, const Operand& d_q,
                                          const Entry& b, int head, int first_query,
                                          int first_column) {
  using Real = typename F::Real;
  const int real_rows = EntryRanges(p, b).q_len - first_query;
  const auto scale = static_cast<Real>(p.scale);
  part.transform([&](Real x, int r) { return F::row(r) < real_rows ? x * scale : 0; });
  const auto row_address = [&](int r) {
    const int query = first_query + F::row(r);
    return query < b.queries.count ? element<StoredOf<Type>>(d_q, b, query, head, first_column)
                                   : nullptr;
  };
  store_fragment<Type, Vectors>(part, row_address, p.dim - first_column, d_q.stride[2]);
}

// A warp for each strip of each head.
template <class Settings>
TRUEATTN_DEVICE void finish_d_q(const FinishDqParameters& parameters) {
  using Real = RealOf<Settings::kType>;
  using Part = Fragment<Real, DqAccumulator::kStrip, 32>;
  const Problem& p = parameters.problem;
  const DqAccumulator& sums = parameters.sums;
  const i64 number = i64{ptx::block_index()} * (Settings::kThreads / kWarpSize) + ptx::warp_index();
  const i64 flat_head = number / sums.strips;
  if (flat_head >= parameters.strips.batch.count() * p.heads) return;
  const TilePlace place = parameters.strips.at(p, static_cast<u32>(flat_head / p.heads),
                                               static_cast<int>(number % sums.strips));
  const int first_query = place.tile * DqAccumulator::kStrip;
  const Entry b = p.entry(place.b, p.packed);
  if (first_query >= b.queries.count) return;
  const auto head = static_cast<int>(flat_head % p.heads);
  for (int column = 0; column < p.dim; column += Part::kColumns) {
    const int block = column / sums.columns;
    const int turns =
        ptx::load_global<int>(sums.semaphore(flat_head, b, first_query / sums.rows, block));
    Part part = DqAccumulatorPart<Part>(sums.strip<Real>(flat_head, b, first_query, block),
                                        sums.columns, column % sums.columns, Part::kRows)
                    .load_if(turns != 0);
    store_query_gradient<Settings::kType, Settings::kVectors>(part, p, parameters.d_q, b, head,
                                                              first_query, column);
  }
}

}  // namespace trueattn::cuda
