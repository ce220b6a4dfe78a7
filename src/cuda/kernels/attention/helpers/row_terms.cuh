// Writes the backward pass's QueryInfo, and each tile's share of d_sinks. A block for each tile.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/attention/query_info.cuh"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/attention/tangent_formulas.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"
#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// sum(dO * O) for the rows of one head, with O as it was before rounding. Either may be a tangent.
template <DType Type>
class OutputTerms {
 public:
  static constexpr int kLanes = 8;

  TRUEATTN_DEVICE OutputTerms(const Operand& d_out, const Operand& out, const Operand& residue,
                              const Entry& b, int head)
      : d_out_{d_out, element<Stored>(d_out, b, 0, head)},
        out_{out, element<Stored>(out, b, 0, head)},
        residue_{residue, element<Stored>(residue, b, 0, head)} {}

  // The part of one of the kLanes that share a row.
  TRUEATTN_DEVICE RealOf<Type> part(int query, int lane, int columns) const {
    constexpr int kPiece = kPieceElements<Type>;
    RealOf<Type> sum = 0;
    for (int column = lane * kPiece; column < columns; column += kLanes * kPiece) {
      const auto load = [&](const Head& head) {
        const i64* const stride = head.tensor.stride;
        return load_piece<Type>(head.data + query * stride[0] + column * stride[2], stride[2],
                                columns - column);
      };
      const Piece<Type> d_out = load(d_out_);
      const Piece<Type> out = load(out_);
      const Piece<Type> residue = size_of(Type) == 2 ? load(residue_) : Piece<Type>{};
      repeat<kPiece>([&](int i) {
        sum = ptx::fma(widen<Type>(d_out[i]), widen<Type>(out[i]) + widen<Type>(residue[i]), sum);
      });
    }
    return sum;
  }

 private:
  using Stored = StoredOf<Type>;

  struct Head {
    const Operand& tensor;
    const Stored* data;
  };

  Head d_out_, out_, residue_;
};

// It takes two Reals of shared memory for each row of a tile, and one for each warp.
template <DType Type>
class RowTermsBlock {
  using Real = RealOf<Type>;

 public:
  // `tangents` is null unless this is the backward pass's tangent.
  TRUEATTN_DEVICE RowTermsBlock(const RowTermsParameters& in, const RowTangentsParameters* tangents)
      : in_(in),
        tangents_(tangents),
        p_(in.problem),
        rows_(in.tiles.tile_size),
        // Heads first, as they are neighbours in the usual layout.
        head_(ptx::block_index() % p_.heads),
        slot_(ptx::block_index() / p_.heads % in.tiles.slots) {
    const TilePlace at = in.tiles.at(p_, ptx::block_index() / p_.heads / in.tiles.slots, slot_);
    b_ = p_.entry(at.b, p_.packed);
    tile_ = at.tile;
  }

  TRUEATTN_DEVICE void run() const {
    if (tile_ * rows_ >= b_.queries.count) return;
    const EntryRanges ranges(p_, b_);
    const int thread = ptx::thread_index();
    if (in_.ranges.present && head_ == 0 && thread == 0) {
      ptx::store_global(
          element<RangeSummary>(in_.ranges, b_, slot_),
          summarize_consecutive(ranges, tile_ * rows_, lesser((tile_ + 1) * rows_, p_.q_len) - 1));
    }
    multiply_outputs(ranges.q_len);
    ptx::sync_block();
    Real d_sink = 0;
    for (int row = thread; row < rows_; row += kHelperThreads)
      d_sink += write_info(row, ranges.q_len);
    if (!in_.sink_terms.present) return;

    repeat<5>([&](int i) { d_sink += ptx::shuffle_xor(d_sink, 1 << i); });
    if (ptx::lane_index() == 0) ptx::store_shared(shared(2 * rows_ + ptx::warp_index()), d_sink);
    ptx::sync_block();
    if (thread != 0) return;
    for (int warp = 1; warp < kHelperWarps; ++warp)
      d_sink += ptx::load_shared<Real>(shared(2 * rows_ + warp));
    ptx::store_global(element<Real>(in_.sink_terms, b_, head_, slot_), d_sink);
  }

 private:
  TRUEATTN_DEVICE static u32 shared(int n) {
    return ptx::shared_base() + n * static_cast<u32>(sizeof(Real));
  }

  // Leaves each row's sum in shared memory, and after them their tangents.
  TRUEATTN_DEVICE void multiply_outputs(int real_queries) const {
    constexpr int kLanes = OutputTerms<Type>::kLanes;
    const int lane = ptx::thread_index() % kLanes;
    const Outputs& saved = in_.outputs;
    for (int row = ptx::thread_index() / kLanes; row < rows_; row += kHelperThreads / kLanes) {
      const int query = tile_ * rows_ + row;
      const auto part = [&](const Operand& d_out, const Operand& out,
                            const Operand& residue) -> Real {
        if (query >= real_queries || !d_out.present) return 0;
        return OutputTerms<Type>(d_out, out, residue, b_, head_).part(query, lane, p_.v_dim);
      };
      const auto put = [&](int place, Real sum) {
        repeat<3>([&](int i) { sum += ptx::shuffle_xor(sum, 1 << i); });
        if (lane == 0) ptx::store_shared(shared(place), sum);
      };
      put(row, part(in_.d_out, saved.out, saved.out_residue));
      if (tangents_ == nullptr) continue;
      const Tangents& t = tangents_->direction;
      put(rows_ + row, part(in_.d_out, t.t_out, t.t_out_residue) +
                           part(t.t_d_out, saved.out, saved.out_residue));
    }
  }

  // Returns the row's share of d_sinks, or of its tangent.
  TRUEATTN_DEVICE Real write_info(int row, int real_queries) const {
    const QueryInfoLayout& at = in_.layout;
    const int query = tile_ * rows_ + row;
    char* const info =
        element<char>(in_.query_info, b_, head_, first_query_slot(b_, rows_) + tile_);
    const auto put = [&](int offset, auto value) { ptx::store_global(info + offset, value); };
    describe_query(p_, at, b_, head_, query, row, put);

    const RowStatistics<Real> statistics(in_.outputs.row_stats, b_, head_, query);
    // A row without logits may be handed any gradient, such as the NaN of a merge of empty parts.
    const auto term_of = [&](int place, const Operand& d_lse) -> Real {
      if (!statistics.has_logits) return 0;
      return ptx::load_shared<Real>(shared(place)) -
             (d_lse.present ? *element<Real>(d_lse, b_, head_, query) : 0);
    };
    const Real row_term = term_of(row, in_.d_lse);
    const bool is_real = query < real_queries;
    const RowStatistics<Real> for_keys = is_real ? statistics : RowStatistics<Real>();
    const int offset = row * static_cast<int>(sizeof(Real));
    put(at.shift + offset, for_keys.shift);
    put(at.log2_sum + offset, for_keys.log2_sum);
    put(at.row_term + offset, is_real ? row_term : 0);
    const bool has_sink = statistics.has_logits && in_.sink_terms.present;
    const Real of_sink =
        has_sink ? weight_of(sink_of<Real>(p_, b_, head_), statistics.shift, statistics.log2_sum)
                 : 0;
    if (tangents_ == nullptr) return has_sink ? -row_term * of_sink : 0;
    if (query >= b_.queries.count) return 0;
    const Tangents& t = tangents_->direction;
    const Real t_row_term = term_of(rows_ + row, t.t_d_lse);
    ptx::store_global(element<Real>(tangents_->t_row_terms, b_, head_, query), t_row_term);
    const Real t_sink = t.t_sinks.present ? t.t_sinks.real<Real>(b_, head_) : 0;
    return sink_gradient_tangent(of_sink, t_sink - *element<Real>(t.t_lse, b_, head_, query),
                                 row_term, t_row_term);
  }

  const RowTermsParameters& in_;
  const RowTangentsParameters* tangents_;
  const Problem& p_;
  int rows_, head_, slot_, tile_;
  Entry b_;
};

template <class Settings>
TRUEATTN_DEVICE void row_terms(const RowTermsParameters& parameters) {
  RowTermsBlock<Settings::kType>(parameters, nullptr).run();
}

template <class Settings>
TRUEATTN_DEVICE void row_tangents(const RowTangentsParameters& parameters) {
  RowTermsBlock<Settings::kType>(parameters.rows, &parameters).run();
}

// Adds up the sink terms of each packed sequence. A thread for each of its heads.
template <class Settings>
TRUEATTN_DEVICE void sum_sink_terms(const RowTermsParameters& parameters) {
  using Real = RealOf<Settings::kType>;
  const Problem& p = parameters.problem;
  const i64 number = i64{ptx::block_index()} * kHelperThreads + ptx::thread_index();
  if (number >= p.batch.count() * p.heads) return;
  const Entry b = p.entry(number / p.heads);
  const i64 head = number % p.heads;
  const int rows = parameters.tiles.tile_size;
  Real sum = 0;
  for (int tile = 0; tile * rows < b.queries.count; ++tile)
    sum += *element<Real>(parameters.sink_terms, b, head, first_query_slot(b, rows) + tile);
  ptx::store_global(element<Real>(parameters.sequence_sink_terms, b, head), sum);
}

}  // namespace trueattn::cuda
