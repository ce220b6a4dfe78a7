// The CPU kernels' view of a problem.
//
// A unit is one key head of one batch entry. Its rows are the queries of all the heads that read
// that key head, heads varying fastest, so one packed tile of keys serves the whole group.
#pragma once

#include <cstdlib>
#include <span>

#include "attention/extents.h"
#include "cpu/line.h"
#include "formulas/attention/key_source.h"
#include "formulas/attention/score.h"

namespace trueattn::cpu {

struct Row {
  int head;  // Within the group.
  int query;
  KeyRange keys;
};

// Where a key's line starts, counted from that of its unit's first.
struct KeyOffset {
  i64 bytes;
};

// A unit's share of an operand: one line for each head and token.
struct Lines {
  Line first;
  i64 head_bytes, token_bytes;

  Line at(int head, int token) const {
    return {first.data + head * head_bytes + token * token_bytes, first.type, first.stride};
  }
  Lines from(int column) const { return {first.from(column), head_bytes, token_bytes}; }
  Line operator[](const Row& row) const { return at(row.head, row.query); }
  Line operator[](KeyOffset key) const {
    return {first.data + key.bytes, first.type, first.stride};
  }
};

// The lines of some rows or keys, in order.
template <class Token>
struct LineList {
  Lines lines;
  std::span<const Token> tokens;
  int columns;

  LineList(const Lines& lines, std::span<const Token> tokens, int columns)
      : lines(lines), tokens(tokens), columns(columns) {}

  int count() const { return static_cast<int>(tokens.size()); }
  Line operator[](int i) const { return lines[tokens[i]]; }
};

class Functions;
struct MaskedRows;

// A problem as the kernels take it.
struct PreparedProblem : Problem {
  Operand segment_keys;  // KeyRange (T): holds all keys that have the query's segment id.
  const Functions* compiled = nullptr;
  MaskedRows* masked_rows = nullptr;  // By worker. Null unless a mask function is left to apply.
  bool has_score_function = false;
};

inline i64 unit_count(const Problem& p) { return p.batch.count() * p.kv_heads; }

// The most rows that a unit may have, and that all have together.
inline i64 most_rows(const Problem& p) { return i64{p.group_size()} * lesser(p.q_len, p.q_tokens); }
inline i64 total_rows(const Problem& p) { return extents_of(p, "TH").count(); }

// Multiplications and additions in one product of these rows with these keys, packing included.
inline double product_operations(const Problem& p, i64 rows, int keys) {
  constexpr double kPackingInRows = 8;
  return (static_cast<double>(rows) + kPackingInRows) * (keys + 1) * (p.dim + p.v_dim);
}

// The most that all units may take.
inline double product_operations(const Problem& p) {
  return static_cast<double>(unit_count(p)) * product_operations(p, 0, p.kv_len) +
         static_cast<double>(total_rows(p)) * (p.kv_len + 1) * (p.dim + p.v_dim);
}

constexpr int kMaxBundle = 8;
constexpr int kTasksPerThread = 4;

// Memory is fastest read in order. So where key heads lie side by side and a unit has too few rows
// to hide the wait, a task takes a bundle of neighbouring units, `most` at most.
inline int bundle_size(const Problem& p, i64 rows, i64 most) {
  constexpr i64 kElementsInCache = 1 << 16;
  if (p.k.stride[0] != 0 && std::abs(p.k.stride[1]) >= std::abs(p.k.stride[0])) return 1;
  const i64 that_fit = kElementsInCache / greater<i64>(1, rows * (p.dim + p.v_dim));
  int size = static_cast<int>(clamped<i64>(lesser(that_fit, most), 1, kMaxBundle));
  while (p.kv_heads % size != 0) --size;
  return size;
}

struct Unit {
  const PreparedProblem& problem;
  i64 index;
  Entry batch;
  int kv_head;
  int group;
  EntryRanges ranges;
  ScoreTerms terms;
  int worker;  // Needed only to apply functions.

  Unit(const PreparedProblem& p, i64 index, int worker = 0)
      : problem(p),
        index(index),
        batch(p.entry(index / p.kv_heads)),
        kv_head(static_cast<int>(index % p.kv_heads)),
        group(p.group_size()),
        ranges(p, batch),
        terms(score_terms(p)),
        worker(worker) {}

  int first_head() const { return kv_head * group; }
  i64 row_count() const { return i64{group} * batch.queries.count; }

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

  // Those of up to `most` rows from `first` on.
  TokenSpan queries_of(i64 first, i64 most) const {
    const auto end = static_cast<int>(ceil_div(lesser(first + most, row_count()), group));
    return {static_cast<int>(first / group), end - static_cast<int>(first / group)};
  }

  TRUEATTN_INLINE KeyRange keys_of(int query) const {
    const KeyRange keys = ranges.keys(query);
    const Operand& spans = problem.segment_keys;
    if (!spans.present || keys.empty()) return keys;
    return keys.within(static_cast<const KeyRange*>(spans.data)[spans.offset(batch, query)]);
  }

  // Describes up to `most` rows from `first` on, in `storage`.
  std::span<const Row> rows(i64 first, int most, Row* storage) const {
    const auto count = static_cast<size_t>(lesser<i64>(most, row_count() - first));
    Row row{static_cast<int>(first % group), static_cast<int>(first / group), {}};
    for (size_t i = 0; i < count; ++i) {
      if (i == 0 || row.head == 0) row.keys = keys_of(row.query);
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
