// The launches of the portable kernels.
#include <algorithm>

#include "cuda/plans/attention/d_q_accumulator.h"
#include "cuda/plans/attention/layouts.h"
#include "cuda/plans/attention/main_kernel.h"
#include "cuda/plans/attention/options.h"
#include "cuda/plans/attention/portable/shapes.h"
#include "cuda/plans/attention/scratch_limit.h"

namespace trueattn::cuda {
namespace {

bool reads_inputs_by_vector(const Problem& p) {
  return reads_by_vector(p.q) && reads_by_vector(p.k) && reads_by_vector(p.v) &&
         (p.pages.k_stride | p.pages.v_stride) % piece_elements(p.k.type) == 0;
}

bool writes_outputs_by_vector(const ForwardArguments& arguments) {
  const int columns = arguments.problem.v_dim;
  return writes_by_vector(arguments.outputs.out, columns) &&
         writes_by_vector(arguments.outputs.out_residue, columns);
}

i64 key_bytes(const Problem& p) { return i64{p.kv_len} * (p.dim + p.v_dim) * size_of(p.q.type); }

// Either the splits are chunks, or they follow from S alone: the batch must not decide the bits.
KeySplits split_keys(const Problem& p) {
  constexpr int kKeyMultiple = 256;
  constexpr int kMostSplits = 64;
  const DType real = sum_type(p.q.type);
  const i64 keys = greater(p.kv_len, 1);
  KeySplits splits{};
  splits.pitch = static_cast<int>(round_up(p.v_dim, piece_elements(real)));
  splits.keys = static_cast<int>(round_up(ceil_div(keys, kMostSplits), kKeyMultiple));
  if (sums_by_chunk(p)) {
    // The chunks' sums grow with T x S. So many blocks fill the GPU even if each folds all chunks.
    const i64 chunk_bytes = extents_of(p, "TH").count() * (splits.pitch + 2) * size_of(real);
    const bool fit = ceil_div(keys, kChunkKeys) <= scratch_limit() / 2 / chunk_bytes;
    splits.keys = fit ? kChunkKeys : static_cast<int>(round_up(keys, kChunkKeys));
  }
  splits.count = static_cast<int>(ceil_div(keys, splits.keys));
  return splits;
}

class PortableForward : public ForwardKernel {
 public:
  PortableForward(const Problem& p, const DeviceProperties& device)
      : p_(p),
        decoding_(is_decoding(p)),
        splits_(decoding_ ? split_keys(p) : KeySplits{}),
        folds_chunks_(sums_by_chunk(p) && (!decoding_ || splits_.keys > kChunkKeys)),
        choice_(choose_forward_shape(p, decoding_, folds_chunks_, device)) {}

  KernelFamily family() const override { return KernelFamily::kCudaPortable; }
  TileShape tile() const override {
    return {decoding_ ? kMostDecodingQueries : choice_.shape.queries, choice_.shape.keys};
  }

  bool copies_bias_tiles() const override { return !decoding_; }

  void reserve(Workspace& workspace) override {
    if (splits_.count <= 1) return;
    const DType real = sum_type(p_.q.type);
    Extents parts = extents_of(p_, "TH");
    parts.size[2] = splits_.count;
    splits_.outputs = take_array(workspace, real, splits_.pitch * size_of(real), parts).data;
    splits_.totals = take_array(workspace, real, 2 * size_of(real), parts);
    set_packing(splits_.totals, p_, "TH");
  }

  void launch(const Stream& stream, const ForwardArguments& arguments) const override {
    const Problem& p = arguments.problem;
    const bool vectors = reads_inputs_by_vector(p) && (decoding_ || reads_by_vector(p.bias)) &&
                         writes_outputs_by_vector(arguments);
    Kernel kernel = portable_kernel("cuda/kernels/attention/portable/forward.cuh",
                                    "portable_forward", p, choice_);
    kernel.set({{"kDimSlices", choice_.dim_slices},
                {"kDecoding", decoding_},
                {"kFoldsChunks", folds_chunks_},
                {"kVectors", vectors}});

    const int heads = decoding_ ? p.group_size() : 1;
    const TileGrid tiles = tile_grid(p, "T", tile().queries);
    const i64 rows = i64{lesser(p.q_tokens, kMostDecodingQueries)} * heads;
    const int row_tiles = decoding_ ? static_cast<int>(ceil_div(rows, choice_.shape.queries)) : 1;
    TileGrid work = tiles;
    if (decoding_) {
      work.batch.size[kMaxBatchAxes - 1] *= tiles.slots;
      work.slots = splits_.count;
    }
    const WorkOrder order =
        work_order(p, work, p.heads / heads, key_bytes(p), stream.device().l2_bytes);
    stream.launch(
        kernel, {order.count() * choice_.v_slices * row_tiles}, choice_.shared_bytes,
        PortableForwardParameters{arguments, tiles, order, choice_.v_slices, row_tiles, splits_});
    if (decoding_) merge_splits(stream, arguments);
  }

 private:
  void merge_splits(const Stream& stream, const ForwardArguments& arguments) const {
    Kernel kernel("cuda/kernels/attention/portable/merge_splits.cuh", "merge_splits", 128, 4);
    kernel.set({{"kType", p_.q.type}});
    if (splits_.count == 1) {
      stream.prepare<MergeSplitsParameters>(kernel);
    } else {
      const TileGrid queries = tile_grid(p_, "T", 1);
      stream.launch(kernel, {queries.count() * p_.heads}, 0,
                    MergeSplitsParameters{arguments, queries, splits_});
    }
  }

  const Problem& p_;
  bool decoding_;
  KeySplits splits_;
  bool folds_chunks_;
  PortableChoice choice_;
};

bool reads_tangents_by_vector(const Tangents& t) {
  return reads_by_vector(t.t_q) && reads_by_vector(t.t_k) && reads_by_vector(t.t_v) &&
         reads_by_vector(t.t_d_out);
}

class PortableTangent : public ForwardKernel {
 public:
  PortableTangent(const Problem& p, const Outputs& saved, std::span<const Tangents> directions,
                  const DeviceProperties& device)
      : saved_(saved),
        directions_(directions),
        choice_(choose_tangent_shape(p, static_cast<int>(directions.size()), device)) {}

  KernelFamily family() const override { return KernelFamily::kCudaPortable; }
  TileShape tile() const override { return {choice_.shape.queries, choice_.shape.keys}; }
  bool copies_bias_tiles() const override { return true; }

  void launch(const Stream& stream, const ForwardArguments& arguments) const override {
    const Problem& p = arguments.problem;
    const bool vectors = reads_inputs_by_vector(p) && reads_by_vector(p.bias) &&
                         writes_outputs_by_vector(arguments) &&
                         std::ranges::all_of(directions_, reads_tangents_by_vector);
    Kernel kernel = portable_kernel("cuda/kernels/attention/portable/forward_tangent.cuh",
                                    "portable_tangent", p, choice_);
    kernel.set({{"kDimSlices", choice_.dim_slices}, {"kVectors", vectors}});
    const TileGrid tiles = tile_grid(p, "T", tile().queries);
    const i64 unit_bytes = key_bytes(p) * (1 + std::ssize(directions_));
    PortableTangentParameters parameters{
        arguments,
        saved_,
        {},
        tiles,
        work_order(p, tiles, p.heads, unit_bytes, stream.device().l2_bytes),
        choice_.v_slices};
    std::ranges::copy(directions_, parameters.directions);
    stream.launch(kernel, {parameters.order.count() * choice_.v_slices}, choice_.shared_bytes,
                  parameters);
  }

 private:
  Outputs saved_;
  std::span<const Tangents> directions_;
  PortableChoice choice_;
};

class PortableBackward : public BackwardKernel {
 public:
  PortableBackward(const Problem& p, const Derivatives& derivatives, const DeviceProperties& device)
      : p_(p),
        makes_d_q_(derivatives.gradients->d_q.present),
        stores_scores_(sums_d_logits(p, *derivatives.gradients)),
        choice_(choose_backward_shape(p, derivatives, device)) {}

  KernelFamily family() const override { return KernelFamily::kCudaPortable; }
  TileShape tile() const override { return {choice_.shape.queries, choice_.shape.keys}; }
  bool copies_bias_tiles() const override { return true; }
  bool makes_d_q() const override { return makes_d_q_; }

  // A large group is shared out, or a single key head could not fill the GPU. Neither could the
  // few blocks whose dS fits the scratch, if each had several heads.
  int heads_per_block() const override {
    int heads = stores_scores_ ? 1 : kMaxHeadsPerBlock;
    while (p_.group_size() % heads != 0) --heads;
    return heads;
  }

  void reserve(Workspace& workspace) override {
    if (!makes_d_q_) return;
    d_q_accumulator_ = take_d_q_accumulator(workspace, p_, choice_.shape.queries, choice_.shape.dim,
                                            choice_.dim_slices);
  }

  void begin(const Stream& stream) const override {
    if (makes_d_q_) clear_d_q_accumulator(stream, p_, d_q_accumulator_);
  }

  void launch(const Stream& stream, const BackwardArguments& arguments) const override {
    stream.launch(
        kernel("portable_backward", arguments, true).set({{"kStoresScores", stores_scores_}}),
        {arguments.order.count() * choice_.dim_slices}, choice_.shared_bytes,
        PortableBackwardParameters{arguments, heads_per_block(), d_q_accumulator_});
  }

  void launch_tangent(const Stream& stream, const BackwardArguments& arguments,
                      const BackwardTangentArguments& tangents) const override {
    stream.launch(
        kernel("portable_backward_tangent", arguments, reads_tangents_by_vector(tangents.direction))
            .set({{"kStoresScores", arguments.gradients.d_bias.present},
                  {"kStoresShares", tangents.share_weights[0].present}}),
        {arguments.order.count() * choice_.dim_slices}, choice_.shared_bytes,
        PortableBackwardTangentParameters{{arguments, heads_per_block(), d_q_accumulator_},
                                          tangents});
  }

  void end(const Stream& stream, const BackwardArguments& arguments) const override {
    if (makes_d_q_) finish_d_q(stream, p_, d_q_accumulator_, arguments.gradients.d_q);
  }

 private:
  Kernel kernel(const char* entry, const BackwardArguments& arguments,
                bool tangents_by_vector) const {
    const Problem& p = arguments.problem;
    const Gradients& gradients = arguments.gradients;
    const bool vectors = tangents_by_vector && reads_inputs_by_vector(p) &&
                         reads_by_vector(p.bias) && reads_by_vector(gradients.d_out) &&
                         writes_by_vector(gradients.d_k, p.dim) &&
                         writes_by_vector(gradients.d_v, p.v_dim);
    return portable_kernel("cuda/kernels/attention/portable/backward.cuh", entry, p, choice_)
        .set({{"kSlices", choice_.dim_slices},
              {"kDecoding", false},
              {"kVectors", vectors},
              {"kMakesDq", makes_d_q_},
              {"kTrainsAlibi", gradients.d_alibi_slopes.present}});
  }

  const Problem& p_;
  bool makes_d_q_, stores_scores_;
  PortableChoice choice_;
  DqAccumulator d_q_accumulator_{};
};

}  // namespace

// With dropout every head has its own words for the keys, so the heads cannot share a tile.
bool is_decoding(const Problem& p) {
  // A serving step has a token or a few for most sequences, and pages bound their keys.
  constexpr int kMostMeanQueries = 4;
  const bool few = p.q_tokens <= kMostDecodingQueries ||
                   (p.packed && p.paged() && p.q_tokens <= kMostMeanQueries * p.batch.sequences());
  const bool rows_fit_an_int =
      p.group_size() <= kMaxLength / (i64{p.q_tokens} + 2 * kMostDecodingQueries);
  return few && !p.has_dropout() && rows_fit_an_int;
}

std::unique_ptr<ForwardKernel> portable_forward(const Problem& p, const DeviceProperties& device) {
  return std::make_unique<PortableForward>(p, device);
}

std::unique_ptr<BackwardKernel> portable_backward(const Problem& p, const Derivatives& derivatives,
                                                  const DeviceProperties& device) {
  return std::make_unique<PortableBackward>(p, derivatives, device);
}

std::unique_ptr<ForwardKernel> portable_tangent(const Problem& p, const Outputs& saved,
                                                std::span<const Tangents> directions,
                                                const DeviceProperties& device) {
  return std::make_unique<PortableTangent>(p, saved, directions, device);
}

}  // namespace trueattn::cuda
