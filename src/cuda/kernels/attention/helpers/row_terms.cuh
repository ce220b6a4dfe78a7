// Writes the backward pass's QueryInfo, and each tile's share of d_sinks. A block for each tile.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/attention/query_info.cuh"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"
#include "cuda/kernels/tiles/elements.cuh"

namespace trueattn::cuda {

// sum(dO * O) for the rows of one head, with O as it was before rounding.
template <DType Type>
class OutputTerms {
 public:
  static constexpr int kLanes = 8;

  TRUEATTN_DEVICE OutputTerms(const RowTermsParameters& parameters, const Entry& b, int head)
      : parameters_(parameters),
        d_out_(element<Stored>(parameters.d_out, b, 0, head)),
        out_(element<Stored>(parameters.outputs.out, b, 0, head)),
        residue_(element<Stored>(parameters.outputs.out_residue, b, 0, head)) {}

  // The part of one of the kLanes that share a row.
  TRUEATTN_DEVICE RealOf<Type> part(int query, int lane) const {
    constexpr int kPiece = kPieceElements<Type>;
    const Outputs& outputs = parameters_.outputs;
    const int columns = parameters_.problem.v_dim;
    RealOf<Type> sum = 0;
    for (int column = lane * kPiece; column < columns; column += kLanes * kPiece) {
      const auto load = [&](const Operand& tensor, const Stored* head) {
        return load_piece<Type>(head + query * tensor.stride[0] + column * tensor.stride[2],
                                tensor.stride[2], columns - column);
      };
      const Piece<Type> d_out = load(parameters_.d_out, d_out_);
      const Piece<Type> out = load(outputs.out, out_);
      const Piece<Type> residue =
          size_of(Type) == 2 ? load(outputs.out_residue, residue_) : Piece<Type>{};
      repeat<kPiece>([&](int i) {
        sum = ptx::fma(widen<Type>(d_out[i]), widen<Type>(out[i]) + widen<Type>(residue[i]), sum);
      });
    }
    return sum;
  }

 private:
  using Stored = StoredOf<Type>;

  const RowTermsParameters& parameters_;
  const Stored *d_out_, *out_, *residue_;
};

// Returns the row's share of d_sinks.
template <class Real>
TRUEATTN_DEVICE Real write_info(const RowTermsParameters& parameters, const Entry& b, int head,
                                int tile, int row, Real output_term, int real_queries) {
  const Problem& p = parameters.problem;
  const QueryInfoLayout& at = parameters.layout;
  const int rows = parameters.tiles.tile_size;
  const int query = tile * rows + row;
  char* const info =
      element<char>(parameters.query_info, b, head, first_query_slot(b, rows) + tile);
  const auto put = [&](int offset, auto value) { ptx::store_global(info + offset, value); };
  describe_query(p, at, b, head, query, row, put);

  Real shift = -infinity<Real>();
  Real log2_sum = 0;
  Real row_term = 0;
  if (query < b.queries.count) {
    shift = *element<Real>(parameters.outputs.row_stats, b, head, query, 0);
    log2_sum =
        *element<Real>(parameters.outputs.row_stats, b, head, query, 1) * static_cast<Real>(kLog2E);
    row_term = output_term;
    if (parameters.d_lse.present) row_term -= *element<Real>(parameters.d_lse, b, head, query);
  }
  // A row without logits may be handed any gradient, such as the NaN of a merge of empty parts.
  const bool has_logits = shift != -infinity<Real>() || log2_sum != log2_sum;
  const bool weighs_keys = has_logits && query < real_queries;
  const int offset = row * static_cast<int>(sizeof(Real));
  put(at.shift + offset, weighs_keys ? usable_shift(shift) : 0);
  put(at.log2_sum + offset, weighs_keys ? log2_sum : infinity<Real>());
  put(at.row_term + offset, weighs_keys ? row_term : 0);
  if (!has_logits || !parameters.sink_terms.present) return 0;
  return -row_term * weight_of(sink_of<Real>(p, b, head), usable_shift(shift), log2_sum);
}

// Takes one Real of shared memory for each row of a tile, and one for each warp.
template <class Settings>
TRUEATTN_DEVICE void row_terms(const RowTermsParameters& parameters) {
  using Real = RealOf<Settings::kType>;
  constexpr int kLanesPerRow = OutputTerms<Settings::kType>::kLanes;
  const Problem& p = parameters.problem;
  const int rows = parameters.tiles.tile_size;
  // Heads first, as they are neighbours in the usual layout.
  const int head = ptx::block_index() % p.heads;
  const int number = ptx::block_index() / p.heads;
  const int tile_slot = number % parameters.tiles.slots;
  const auto [index, tile] = parameters.tiles.at(p, number / parameters.tiles.slots, tile_slot);
  const Entry b = p.entry(index, p.packed);
  if (tile * rows >= b.queries.count) return;
  const EntryRanges ranges(p, b);
  const int real_queries = ranges.q_len;
  const int thread = ptx::thread_index();
  if (parameters.ranges.present && head == 0 && thread == 0) {
    ptx::store_global(
        element<RangeSummary>(parameters.ranges, b, tile_slot),
        summarize_consecutive(ranges, tile * rows, lesser((tile + 1) * rows, p.q_len) - 1));
  }
  const auto slot = [](int n) { return ptx::shared_base() + n * static_cast<u32>(sizeof(Real)); };

  const OutputTerms<Settings::kType> terms(parameters, b, head);
  for (int row = thread / kLanesPerRow; row < rows; row += kHelperThreads / kLanesPerRow) {
    const int query = tile * rows + row;
    Real sum = query < real_queries ? terms.part(query, thread % kLanesPerRow) : 0;
    repeat<3>([&](int i) { sum += ptx::shuffle_xor(sum, 1 << i); });
    if (thread % kLanesPerRow == 0) ptx::store_shared(slot(row), sum);
  }
  ptx::sync_block();
  Real d_sink = 0;
  for (int row = thread; row < rows; row += kHelperThreads) {
    d_sink +=
        write_info(parameters, b, head, tile, row, ptx::load_shared<Real>(slot(row)), real_queries);
  }
  if (!parameters.sink_terms.present) return;

  repeat<5>([&](int i) { d_sink += ptx::shuffle_xor(d_sink, 1 << i); });
  if (ptx::lane_index() == 0) ptx::store_shared(slot(rows + ptx::warp_index()), d_sink);
  ptx::sync_block();
  if (thread != 0) return;
  for (int warp = 1; warp < kHelperWarps; ++warp)
    d_sink += ptx::load_shared<Real>(slot(rows + warp));
  ptx::store_global(element<Real>(parameters.sink_terms, b, head, tile_slot), d_sink);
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
