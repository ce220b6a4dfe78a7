#include "cuda/plans/attention/entries.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "attention/extents.h"

namespace trueattn::cuda {
namespace {

constexpr int kMostBlocks = 256;
constexpr int kVoteBytes = kHelperWarps * sizeof(int);

Kernel kernel_of(const char* entry) {
  return {"cuda/kernels/attention/helpers/entries.cuh", entry, kHelperThreads, 4};
}

TokenFill fill_of(const Problem& p, Operand result, std::string_view axes,
                  float first_padding = 0) {
  Extents extents = extents_of(p, axes);
  const size_t token_axis = axes.find_first_of("TS");
  std::swap(result.stride[0], result.stride[token_axis]);
  std::swap(extents.size[0], extents.size[token_axis]);
  return {result,
          static_cast<int>(extents.size[1]),
          static_cast<int>(extents.size[2]),
          {first_padding, 0}};
}

}  // namespace

Entries::Entries(const Problem& p, Workspace& workspace) : parameters_{p, nullptr, nullptr, 1} {
  if (!p.packed) return;
  parameters_.problem.sequences = parameters_.sequences = workspace.take<Sequence>(p.batch.count());
  parameters_.faulty = workspace.take<int>(p.batch.count());
  parameters_.blocks_per_pack =
      static_cast<int>(clamped<i64>(ceil_div(p.batch.sequences(), kHelperWarps), 1, kMostBlocks));
}

void Entries::begin(const Stream& stream) const {
  const Problem& p = problem();
  if (!p.packed) return;
  stream.launch(kernel_of("check_entries"), {p.batch.packs().count() * parameters_.blocks_per_pack},
                kVoteBytes, parameters_);
}

void Entries::fill_tokens(const Stream& stream, const char* axis,
                          std::initializer_list<TokenFill> fills) const {
  if (std::ranges::none_of(fills, [](const TokenFill& fill) { return fill.result.present; }))
    return;
  const Problem& p = problem();
  const Extents extents = extents_of(p, axis);
  FillTokensParameters parameters{
      p, parameters_.faulty, extents.batch, static_cast<int>(extents.size[0]), packing_of(p, axis),
      {}};
  std::ranges::copy(fills, parameters.fills);
  const i64 warps = extents.batch.count() * ceil_div(extents.size[0], 32);
  stream.launch(kernel_of("fill_tokens"), {ceil_div(warps, kHelperWarps)}, 0, parameters);
}

void Entries::finish(const Stream& stream, const Outputs& outputs, float empty_lse) const {
  const Problem& p = problem();
  if (!p.packed && !p.paged()) return;
  fill_tokens(
      stream, "T",
      {fill_of(p, outputs.out, "THE"), fill_of(p, outputs.out_residue, "THE"),
       fill_of(p, outputs.lse, "HT", empty_lse), fill_of(p, outputs.row_stats, "HT2", -INFINITY)});
}

// A call that is only paged needs nothing: a faulty entry's row statistics are NaN.
void Entries::finish(const Stream& stream, const Gradients& gradients) const {
  const Problem& p = problem();
  if (!p.packed) return;
  fill_tokens(stream, "T", {fill_of(p, gradients.d_q, "THD")});
  fill_tokens(stream, "S", {fill_of(p, gradients.d_k, "SGD"), fill_of(p, gradients.d_v, "SGE")});
  for_each_gradient(
      [&](const InputSpec& spec, const Operand& x) {
        if (spec.role == Role::kMatmul || !x.present || x.empty) return;
        const auto [batch, size] = extents_of(p, spec.axes).stored_by(x);
        const i64 blocks = ceil_div(batch.count() * size[0] * size[1] * size[2], kHelperThreads);
        stream.launch(
            kernel_of("spoil_if_faulty"), {lesser<i64>(blocks, kMostBlocks)}, kVoteBytes,
            SpoilParameters{
                parameters_.faulty, p.batch.count(), x, batch, {size[0], size[1], size[2]}});
      },
      gradients);
}

}  // namespace trueattn::cuda
