#include "cuda/plans/attention/hopper/shapes.h"

#include <array>
#include <utility>

#include "cuda/plans/attention/options.h"
#include "cuda/runtime/tuning.h"

namespace trueattn::cuda::hopper {
namespace {

constexpr const char* kBackward = "hopper_backward";

struct Buffering {
  int own_stages, stages;
};

int tile_width(int head_size) {
  return head_size <= 32 ? 32 : static_cast<int>(round_up(head_size, 64));
}

Shape make_shape(const Problem& p, int queries, int keys, Buffering buffering, bool backward) {
  return {tile_width(p.dim),
          tile_width(p.v_dim),
          queries,
          keys,
          buffering.own_stages,
          buffering.stages,
          p.bias.present ? size_of(p.bias.type) : 0,
          p.bias.present && p.bias.stride[1] != 0,
          p.has_dropout(),
          !p.mask.present         ? 0
          : p.mask.stride[1] == 0 ? 1
                                  : queries,
          query_info_layout(p, queries, backward).bytes};
}

bool admit(const TileOverrides& overrides, const Shape& s) {
  return overrides.admit({{"queries", s.queries},
                          {"keys", s.keys},
                          {"stages", s.stages},
                          {"own_stages", s.own_stages}});
}

// The best shape that treats dS in this way and has at least that many stages.
std::optional<BackwardShape> fit_backward(const Problem& p, ScoreUses uses, int fewest_stages,
                                          int shared_bytes) {
  const TileOverrides overrides(kBackward);
  constexpr std::array<Buffering, 5> kBestFirst = {{{2, 3}, {2, 2}, {1, 3}, {1, 2}, {1, 1}}};
  const int dim = tile_width(p.dim);
  const int v_dim = tile_width(p.v_dim);
  // A consumer's registers hold 256 columns of dK and dV.
  const int keys = dim + v_dim <= 256 ? 128 : 64;
  if (uses.d_q && (keys == 64 || dim > 128)) return std::nullopt;
  for (int queries = greater(dim, v_dim) <= 64 ? 128 : 64; queries >= 64; queries /= 2) {
    for (const Buffering buffering : kBestFirst) {
      if (buffering.stages < fewest_stages || (uses.d_q && buffering.stages > 2)) continue;
      Shape shape = make_shape(p, queries, keys, buffering, true);
      if (!admit(overrides, shape)) continue;
      // Each consumer makes at least 32 columns of dQ.
      if (uses.d_q && d_q_block_columns(shape) < 32) shape.dim *= 2;
      if (BackwardLayout(shape, uses).control.end() <= shared_bytes) return {{shape, uses}};
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<ForwardShape> choose_forward_shape(const Problem& p, int shared_bytes) {
  const TileOverrides overrides("hopper_forward");
  // Small heads leave so little matrix work beside each softmax that it takes three consumers to
  // keep the matrix units busy.
  const int queries = overrides.of("queries").value_or(greater(p.dim, p.v_dim) <= 64 ? 192 : 128);
  for (const auto& [stages, value_stages] : {std::pair{2, 2}, {1, 2}, {1, 1}}) {
    for (int keys = p.v_dim <= 128 ? 128 : 64; keys >= 64; keys /= 2) {
      for (const int own_stages : {2, 1}) {
        const Shape shape = make_shape(p, queries, keys, {own_stages, stages}, false);
        // Three consumers have too few registers for wider values.
        if (!admit(overrides, shape) || (queries == 192 && shape.v_dim > 64)) continue;
        if (ForwardLayout(shape, value_stages).control.end() <= shared_bytes) {
          return {{shape, value_stages}};
        }
      }
    }
  }
  overrides.fail_if_any();
  return std::nullopt;
}

std::optional<BackwardShape> choose_backward_shape(const Problem& p, const Gradients& gradients,
                                                   int shared_bytes) {
  const bool d_q = gradients.d_q.present;
  const bool summed = sums_d_logits(p, gradients);
  const bool before_slope = summed && score_terms(p).have_slope();
  // A dS that is stored anyway gives dQ more cheaply than the kernel does, unless it lacks the
  // logit's slope. Storing it also beats making dQ with a single stage.
  const ScoreUses with_d_q{true, summed, before_slope};
  const ScoreUses without{false, summed || d_q, before_slope};
  if (d_q && !summed) {
    if (const auto shape = fit_backward(p, with_d_q, 2, shared_bytes)) return shape;
  }
  const ScoreUses uses = d_q && before_slope ? with_d_q : without;
  if (const auto shape = fit_backward(p, uses, 2, shared_bytes)) return shape;
  if (const auto shape = fit_backward(p, uses, 1, shared_bytes)) return shape;
  TileOverrides(kBackward).fail_if_any();
  return std::nullopt;
}

}  // namespace trueattn::cuda::hopper
