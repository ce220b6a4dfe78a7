#include "cpu/functions/bounds.h"

#include "attention/extents.h"
#include "cpu/functions/instructions.h"
#include "formulas/attention/visibility.h"
#include "functions/ranges.h"

namespace trueattn::cpu {
namespace {

using functions::Range;

Range shifted(Range range, const Operand& by, const Entry& b) {
  const i64 origin = by.present ? by.integer(b) : 0;
  return functions::range_of(TRUEATTN_OP_ADD, range, {origin, origin}, {});
}

Range range_of_table(const Problem& p, const functions::Table& table) {
  const Operand& x = p.integer_tables;
  const BatchShape batch = stored_batch(x, p.batch);
  // Reading it must cost little beside the attention.
  if (batch.count() * table.size() > extents_of(p, "SGD").count()) return {};
  Range range = functions::kNoIntegers;
  for (i64 entry = 0; entry < batch.count(); ++entry) {
    const Line line{x.address(batch.index(entry), table.start), x.type, x.stride[0]};
    range = range.with(range_in(line, table.size()));
  }
  return range;
}

}  // namespace

bool has_telling_data(const Problem& p) {
  return p.packed || p.q_offsets.present || p.q_positions.present || p.integer_tables.present ||
         p.entry_numbers.present || p.head_origin.present || p.key_origin.present;
}

functions::Bounds bounds_from_data(const Problem& p) {
  constexpr Range kNone = functions::kNoIntegers;
  functions::Bounds bounds{kNone, kNone, kNone, kNone, [&p](const functions::Table& table) {
                             return range_of_table(p, table);
                           }};
  for (i64 entry = 0; entry < p.batch.count(); ++entry) {
    const Entry b = p.entry(entry);
    const EntryRanges ranges(p, b);
    if (ranges.q_len == 0 || ranges.kv_len == 0) continue;
    const i64 number = p.entry_numbers.present ? 0 : entry;
    const Range positions =
        p.q_positions.present
            ? range_in({p.q_positions.address(b), p.q_positions.type, p.q_positions.stride[0]},
                       ranges.q_len)
            : Range{ranges.position(0), ranges.position(ranges.q_len - 1)};
    bounds.batch = bounds.batch.with(shifted({number, number}, p.entry_numbers, b));
    bounds.head = bounds.head.with(shifted({0, p.heads - 1}, p.head_origin, b));
    bounds.query = bounds.query.with(shifted(positions, p.key_origin, b));
    bounds.key = bounds.key.with(shifted({0, ranges.kv_len - 1}, p.key_origin, b));
  }
  return bounds;
}

}  // namespace trueattn::cpu
