#include "cpu/layers/kernels.h"
#include "cpu/linear/plan.h"

namespace trueattn::layers {
namespace {

// Below this, reducing within vectors costs more than transposing rows into lanes.
constexpr int kShortRow = 48;
// Keeps what a chunk of several passes works on in the first cache.
constexpr int kStreamedTileBytes = 4096;
// A chunk's memory must stay in the cache for the lanes that come next, and columns that lie far
// apart fall in few of its sets.
constexpr int kAcrossChunk = 64;

// A length near `wanted` that cuts each run of columns into equal chunks, if there is one.
int fitted_to_runs(const RowProblem& p, int wanted) {
  constexpr int kStep = 32;
  for (int length = 2 * wanted; p.columns.rank > 1 && length >= wanted / 8; length -= kStep) {
    if (p.columns.size[0] % length == 0) return length;
  }
  return wanted;
}

Cuts cut_rows(RowProblem& p) {
  const i64 length = p.columns.count;
  const int real_bytes = size_of(sum_type(p.type));
  if (length < kShortRow && (p.summarizes || p.rows.count > 1)) p.across = true;
  if (p.across) return {kAcrossChunk, 32};
  const bool fits_tile = p.summarizes && length <= kTileBytes / real_bytes;
  if (fits_tile && p.columns.rank == 1) return {kTileBytes / real_bytes, 1};
  return {fitted_to_runs(p, kStreamedTileBytes / real_bytes), p.summarizes ? 128 : 32};
}

}  // namespace

const Backend& cpu_backend() {
  static constexpr Backend kBackend{cut_rows, run_rows_on_cpu, run_pool_on_cpu,
                                    cpu::reserve_product, cpu::run_product};
  return kBackend;
}

}  // namespace trueattn::layers
