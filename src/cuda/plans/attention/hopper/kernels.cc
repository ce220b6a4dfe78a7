#include "cuda/plans/attention/hopper/kernels.h"

#include "base/error.h"
#include "cuda/plans/attention/d_q_accumulator.h"
#include "cuda/plans/attention/hopper/shapes.h"
#include "cuda/plans/attention/hopper/tensor_maps.h"
#include "cuda/plans/attention/layouts.h"
#include "cuda/plans/attention/options.h"

namespace trueattn::cuda {
namespace hopper {
namespace {

using Mapped = std::optional<MappedOperand>;

Mapped map_queries(const Operand& operand, const Problem& p, int columns) {
  return MappedOperand::of_tokens(operand, p.batch, p.q_tokens, p.heads, columns);
}

Mapped map_keys(const Operand& operand, const Problem& p, int columns) {
  return MappedOperand::of_tokens(operand, p.batch, p.kv_tokens, p.kv_heads, columns);
}

Mapped map_scores(const Operand& operand, const Problem& p) {
  return MappedOperand::of_scores(operand, p.batch, p.heads, p.q_len, p.kv_len);
}

// Without vector strides the plan puts an array of its own in an operand's place.
bool can_map_scores(const Operand& operand, const Problem& p) {
  return !operand.present || !has_vector_strides(operand) || map_scores(operand, p);
}

bool serves(const Problem& p) {
  // So that the tickets drawn past the last item still fit an int.
  constexpr i64 kMostTiles = i64{1} << 30;
  const i64 tiles =
      greater(tile_grid(p, "T", kGroupRows).count(), tile_grid(p, "S", kGroupRows).count());
  const bool bias_has_rows = !p.bias.present || p.bias.stride[2] != 0 || p.kv_len == 1;
  return size_of(p.q.type) == 2 && p.kv_len > 0 && p.kv_tokens > 0 && !p.paged() &&
         greater(p.dim, p.v_dim) <= kWidestHead && tiles <= kMostTiles / p.heads &&
         map_queries(p.q, p, p.dim) && map_keys(p.k, p, p.dim) && map_keys(p.v, p, p.v_dim) &&
         bias_has_rows && can_map_scores(p.bias, p);
}

// Fills in an operand's part of a launch's parameters.
void attach(const Stream& stream, const Mapped& operand, int tile_rows, int tile_columns,
            TensorMap& map, PlaneSteps& planes) {
  if (!operand) fail(TRUEATTN_INTERNAL_ERROR, "an operand of a Hopper kernel has no tensor map");
  map = operand->encode(stream, tile_rows, tile_columns);
  planes = operand->steps();
}

template <class Parameters>
void attach_inputs(const Stream& stream, const Shape& s, Parameters& to) {
  const Problem& p = to.arguments.problem;
  attach(stream, map_queries(p.q, p, p.dim), s.queries, s.dim, to.maps.q, to.planes.q);
  attach(stream, map_keys(p.k, p, p.dim), s.keys, s.dim, to.maps.k, to.planes.k);
  attach(stream, map_keys(p.v, p, p.v_dim), s.keys, s.v_dim, to.maps.v, to.planes.v);
  if (!p.bias.present) return;
  attach(stream, map_scores(p.bias, p), s.bias_rows(), s.keys, to.maps.bias, to.planes.bias);
}

// An MMA needs only as many steps of 16 as reach the head's last element.
int depth(int head_size) { return static_cast<int>(round_up(head_size, 16)); }

Kernel make_kernel(const char* file, const char* entry, int consumers, const Problem& p,
                   const Shape& shape) {
  Kernel kernel(file, entry, (consumers + 1) * kGroupThreads);
  return set_options(kernel, p).set({{"kDim", shape.dim},
                                     {"kVDim", shape.v_dim},
                                     {"kDepth", depth(p.dim)},
                                     {"kQueries", shape.queries},
                                     {"kKeys", shape.keys},
                                     {"kOwnStages", shape.own_stages},
                                     {"kStages", shape.stages},
                                     {"kBiasByQuery", shape.bias_by_query}});
}

Grid persistent_grid(const WorkOrder& order, const DeviceProperties& device) {
  return {lesser<i64>(order.count(), device.multiprocessors)};
}

class Forward : public ForwardKernel {
 public:
  Forward(const Problem& p, const ForwardShape& choice, const DeviceProperties& device)
      : shape_(choice.shape),
        value_stages_(choice.value_stages),
        tiles_(tile_grid(p, "T", shape_.queries)) {
    const i64 key_bytes = i64{p.kv_len} * (p.dim + p.v_dim) * size_of(p.k.type);
    order_ = work_order(p, tiles_, p.heads, key_bytes / p.group_size(), device.l2_bytes);
    needs_tickets_ = order_.count() > device.multiprocessors;
  }

  KernelFamily family() const override { return KernelFamily::kCudaHopper; }
  TileShape tile() const override { return {shape_.queries, shape_.keys}; }
  bool copies_bias_tiles() const override { return true; }

  void reserve(Workspace& workspace) override {
    if (needs_tickets_) tickets_ = workspace.take<int>(1);
  }

  void launch(const Stream& stream, const ForwardArguments& arguments) const override {
    const Problem& p = arguments.problem;
    Kernel kernel = make_kernel("cuda/kernels/attention/hopper/forward.cuh", "hopper_forward",
                                shape_.queries / kGroupRows, p, shape_);
    kernel.set({{"kValueStages", value_stages_},
                {"kVectors", writes_by_vector(arguments.outputs.out, p.v_dim) &&
                                 writes_by_vector(arguments.outputs.out_residue, p.v_dim)}});
    ForwardParameters parameters{{}, {}, arguments, tiles_, order_, tickets_};
    attach_inputs(stream, shape_, parameters);
    if (needs_tickets_) stream.fill_bytes(tickets_, 0, sizeof(int));
    stream.launch(kernel, persistent_grid(order_, stream.device()),
                  ForwardLayout(shape_, value_stages_).control.end(), parameters);
  }

 private:
  Shape shape_;
  int value_stages_;
  TileGrid tiles_;
  WorkOrder order_{};
  bool needs_tickets_ = false;
  int* tickets_ = nullptr;
};

class Backward : public BackwardKernel {
 public:
  Backward(const Problem& p, const BackwardShape& choice)
      : p_(p), shape_(choice.shape), uses_(choice.uses) {}

  KernelFamily family() const override { return KernelFamily::kCudaHopper; }
  TileShape tile() const override { return {shape_.queries, shape_.keys}; }
  bool copies_bias_tiles() const override { return true; }
  bool makes_d_q() const override { return uses_.d_q; }

  // A large group is shared out, or a single key head could not fill the GPU. Nor could a slab
  // of the scratch, if each of its blocks stored dS for several heads.
  int heads_per_block() const override {
    int heads = uses_.stored ? 1 : 8;
    while (p_.group_size() % heads != 0) --heads;
    return heads;
  }

  void reserve(Workspace& workspace) override {
    if (!uses_.d_q) return;
    const int columns = d_q_block_columns(shape_);
    d_q_ = take_d_q_accumulator(workspace, p_, kGroupRows, columns,
                                static_cast<int>(ceil_div(p_.dim, columns)));
  }

  void begin(const Stream& stream) const override {
    if (uses_.d_q) clear_d_q_accumulator(stream, p_, d_q_);
  }

  void launch(const Stream& stream, const BackwardArguments& a) const override {
    const Problem& p = a.problem;
    Kernel kernel = make_kernel("cuda/kernels/attention/hopper/backward.cuh", "hopper_backward",
                                kBackwardConsumers, p, shape_);
    kernel.set({{"kVDepth", depth(p.v_dim)},
                {"kMakesDq", uses_.d_q},
                {"kStoresScores", uses_.stored},
                {"kStoresBeforeSlope", uses_.stored_before_slope},
                {"kSharesKeys", a.d_k_sums.sums.present || a.d_v_sums.sums.present},
                {"kVectors", writes_by_vector(a.gradients.d_k, p.dim) &&
                                 writes_by_vector(a.gradients.d_v, p.v_dim)}});
    BackwardParameters to{{}, {}, a, d_q_, heads_per_block()};
    attach_inputs(stream, shape_, to);
    attach(stream, map_queries(a.gradients.d_out, p, p.v_dim), shape_.queries, shape_.v_dim,
           to.maps.d_out, to.planes.d_out);
    if (uses_.stored) {
      attach(stream,
             MappedOperand::of_scores(a.d_scores, a.slab.batch, a.slab.heads, p.q_len, a.slab.keys),
             shape_.queries, shape_.keys, to.maps.d_scores, to.planes.d_scores);
    }
    stream.launch(kernel, persistent_grid(a.order, stream.device()),
                  BackwardLayout(shape_, uses_).control.end(), to);
  }

  void end(const Stream& stream, const BackwardArguments& arguments) const override {
    if (uses_.d_q) finish_d_q(stream, p_, d_q_, arguments.gradients.d_q);
  }

 private:
  const Problem& p_;
  Shape shape_;
  ScoreUses uses_;
  DqAccumulator d_q_{};
};

// The plan stores dS in d_bias itself only if that is aligned.
bool can_store_in(Operand d_bias, const Problem& p) {
  d_bias.data = nullptr;
  return can_map_scores(d_bias, p);
}

}  // namespace
}  // namespace hopper

std::unique_ptr<ForwardKernel> hopper_forward(const Problem& p, const DeviceProperties& device) {
  // Decoding is for the portable kernel, so a row-invariant call must use that for any length.
  // A pack stays here however few its tokens, or one sequence would decide the bits of another.
  if ((is_decoding(p) && !p.packed) || p.row_invariant || !hopper::serves(p)) return nullptr;
  const auto shape = hopper::choose_forward_shape(p, device.shared_bytes_per_block);
  return shape ? std::make_unique<hopper::Forward>(p, *shape, device) : nullptr;
}

std::unique_ptr<BackwardKernel> hopper_backward(const Problem& p, const Gradients& gradients,
                                                const DeviceProperties& device) {
  if (!hopper::serves(p) || !hopper::map_queries(gradients.d_out, p, p.v_dim) ||
      !hopper::can_store_in(gradients.d_bias, p)) {
    return nullptr;
  }
  const auto shape = hopper::choose_backward_shape(p, gradients, device.shared_bytes_per_block);
  if (!shape) return nullptr;
  // Only a bias tells how much dS a packed sequence may have.
  if (p.packed && shape->uses.stored && !gradients.d_bias.present) return nullptr;
  return std::make_unique<hopper::Backward>(p, *shape);
}

}  // namespace trueattn::cuda
