#include "cpu/layers/kernels.h"

namespace trueattn::layers {
namespace {

// Below this, reducing within vectors costs more than transposing rows into lanes.
constexpr i64 kShortRow = 48;
// Keeps what a chunk of several passes works on in the first cache.
constexpr int kStreamedTileBytes = 4096;
// Rows that lie far apart fall in few cache sets, and must stay there for the neighbouring lanes.
constexpr int kAcrossChunk = 32;

Cuts cut_rows(RowProblem& p) {
  const i64 length = p.columns.count;
  const int real_bytes = size_of(sum_type(p.type));
  if (length < kShortRow && p.rows.size[0] > 1) p.across = true;
  if (p.across) return {length <= 2 * kAcrossChunk ? 2 * kAcrossChunk : kAcrossChunk, 32};
  if (p.summarizes && length <= kTileBytes / real_bytes) return {kTileBytes / real_bytes, 1};
  return {kStreamedTileBytes / real_bytes, p.summarizes ? 128 : 32};
}

}  // namespace

const Backend& cpu_backend() {
  static constexpr Backend kBackend{cut_rows, run_rows_on_cpu, run_pool_on_cpu};
  return kBackend;
}

}  // namespace trueattn::layers
