// The lines of a tensor lie too far apart for the processor to fetch them ahead by itself, so tasks
// queue what they and the next task will read and write.
#pragma once

#include "cpu/attention/key_tile.h"
#include "cpu/matmul/prefetch_queue.h"

namespace trueattn::cpu {

// Fetching is spread over this share of a bound on the work before it is needed. Masks hide some.
constexpr double kPrefetchShare = 0.25;

// Queues the first `columns` elements of some tokens of neighbouring heads.
inline void enqueue(PrefetchQueue& queue, const Lines& lines, int heads, TokenSpan tokens,
                    int columns) {
  i64 bytes = contiguous_bytes(lines.first, columns);
  const bool side_by_side = lines.head_bytes == bytes;
  if (side_by_side) bytes *= heads;
  const int regions = side_by_side || lines.head_bytes == 0 ? 1 : heads;
  for (int head = 0; head < regions; ++head) {
    queue.add({lines.at(head, tokens.first).data, bytes, lines.token_bytes, tokens.count});
  }
}

inline TokenSpan queries_of(std::span<const Row> rows) {
  if (rows.empty()) return {0, 0};
  return {rows.front().query, rows.back().query + 1 - rows.front().query};
}

// Whether a call's tensors may not be in any cache, and are worth fetching a task ahead.
inline bool is_large(const Problem& p) {
  constexpr i64 kLargeBytes = 1 << 20;
  return (total_rows(p) + extents_of(p, "SG").count()) * (p.dim + p.v_dim) * size_of(p.q.type) >
         kLargeBytes;
}

// Whether an operand shaped like the scores is small or reread often enough to need no fetching.
inline bool stays_in_cache(const Problem& p, const Operand& x) {
  constexpr i64 kCacheBytes = 1 << 19;
  return x.stride[1] == 0 || score_extents(p).stored_by(x).count() * size_of(x.type) <= kCacheBytes;
}

// Queues the part of an operand shaped like the scores that belongs to some rows and columns.
inline void enqueue_scores(PrefetchQueue& queue, const Unit& unit, const Operand& x,
                           std::span<const Row> rows, const KeyTile& tile, const Columns& columns) {
  if (!x.present || stays_in_cache(unit.problem, x)) return;
  enqueue(queue, unit.by_head(x).from(tile.first() + columns.begin), unit.group, queries_of(rows),
          columns.keys);
}

// Queues what TileLogits will read.
inline void enqueue_terms(PrefetchQueue& queue, const Unit& unit, std::span<const Row> rows,
                          const KeyTile& tile, const Columns& columns) {
  enqueue_scores(queue, unit, unit.problem.bias, rows, tile, columns);
  if (columns.check_mask) enqueue_scores(queue, unit, unit.problem.mask, rows, tile, columns);
}

}  // namespace trueattn::cpu
