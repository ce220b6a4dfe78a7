// The CPU kernels' view of a problem.
//
// A unit is one key head of one batch entry. Its rows are the queries of all the heads that read
// that key head, heads varying fastest, so one packed tile of keys serves the whole group.
#pragma once

#include <cstdlib>
#include <span>

#include "cpu/line.h"
#include "formulas/attention/key_source.h"
#include "formulas/attention/score.h"

namespace trueattn::cpu {

struct Row {
  int head;  // Within the group.
  int query;
  KeyRange keys;
};

// A unit's share of an operand: one line for each head and token.
struct Lines {
  Line first;
  i64 head_bytes, token_bytes;

  Line at(int head, int token) const {
    return {first.data + head * head_bytes + token * token_bytes, first.type, first.stride};
  }
  Line operator[](const Row& row) const { return at(row.head, row.query); }
  Line operator[](int key) const { return at(0, key); }
};

inline i64 unit_count(const Problem& p) { return p.batch.count() * p.kv_heads; }
inline i64 rows_per_unit(const Problem& p) { return i64{p.group_size()} * p.q_len; }

// Multiplications and additions in one product over all pairs, for choosing a thread count.
inline double product_operations(const Problem& p) {
  constexpr double kPackingInRows = 8;
  return static_cast<double>(unit_count(p)) *
         (static_cast<double>(rows_per_unit(p)) + kPackingInRows) * (p.kv_len + 1) *
         (p.dim + p.v_dim);
}

constexpr int kMaxBundle = 8;

// Memory is fastest read in order. So where key heads lie side by side and a unit has too few rows
// to hide the wait, a task takes a bundle of neighbouring units. `tasks` counts them unbundled.
inline int bundle_size(const Problem& p, i64 tasks, int threads) {
  constexpr i64 kElementsInCache = 1 << 16;
  constexpr i64 kTasksPerThread = 4;
  if (std::abs(p.k.stride[1]) >= std::abs(p.k.stride[0])) return 1;
  const i64 that_fit = kElementsInCache / greater<i64>(1, rows_per_unit(p) * (p.dim + p.v_dim));
  const i64 that_balance = threads == 1 ? tasks : tasks / (kTasksPerThread * threads);
  int size = static_cast<int>(clamped<i64>(lesser(that_fit, that_balance), 1, kMaxBundle));
  while (p.kv_heads % size != 0) --size;
  return size;
}

struct Unit {
  const Problem& problem;
  i64 index;
  BatchIndex batch;
  int kv_head;
  int group;
  EntryRanges ranges;
  ScoreTerms terms;

  Unit(const Problem& p, i64 index)
      : problem(p),
        index(index),
        batch(p.batch.index(index / p.kv_heads)),
        kv_head(static_cast<int>(index % p.kv_heads)),
        group(p.group_size()),
        ranges(p, batch),
        terms(score_terms(p)) {}

  int first_head() const { return kv_head * group; }

  // Of an operand shaped like q, like the bias, and like k.
  Lines by_query(const Operand& x) const {
    return lines(x, x.offset(batch, 0, first_head()), x.stride[1], x.stride[0]);
  }
  Lines by_head(const Operand& x) const {
    return lines(x, x.offset(batch, first_head()), x.stride[0], x.stride[1]);
  }
  Lines by_key(const Operand& x) const {
    return lines(x, KeySource(problem, batch, first_head()).offset(x), x.stride[1], x.stride[0]);
  }

  // Describes up to `most` rows from `first` on, in `storage`.
  std::span<const Row> rows(i64 first, int most, Row* storage) const {
    const auto count = static_cast<size_t>(lesser<i64>(most, rows_per_unit(problem) - first));
    Row row{static_cast<int>(first % group), static_cast<int>(first / group), {}};
    for (size_t i = 0; i < count; ++i) {
      if (i == 0 || row.head == 0) row.keys = ranges.keys(row.query);
      storage[i] = row;
      if (++row.head == group) row = {0, row.query + 1, {}};
    }
    return {storage, count};
  }

  std::span<const Row> without_padding(std::span<const Row> rows) const {
    while (!rows.empty() && rows.back().query >= ranges.q_len) rows = rows.first(rows.size() - 1);
    return rows;
  }

 private:
  static Lines lines(const Operand& x, i64 offset, i64 head_stride, i64 token_stride) {
    const int size = size_of(x.type);
    return {{static_cast<char*>(x.data) + offset * size, x.type, x.stride[2]},
            head_stride * size,
            token_stride * size};
  }
};

}  // namespace trueattn::cpu
