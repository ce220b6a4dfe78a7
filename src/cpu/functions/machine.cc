#include "cpu/functions/machine.h"

#include <algorithm>
#include <cstring>

#include "functions/ranges.h"

namespace trueattn::cpu {
namespace {

using functions::Kind;
using functions::Node;
using functions::Range;

const Operand& tables_of(const Problem& p, int op) {
  return op == TRUEATTN_OP_LOAD_REAL      ? p.real_tables
         : op == TRUEATTN_OP_LOAD_INTEGER ? p.integer_tables
                                          : p.bool_tables;
}

template <class T>
void fill_block(void* block, T x) {
  std::fill_n(static_cast<T*>(block), kBlockLanes, x);
}

void fill_with_integer(void* block, Kind kind, i64 x) {
  kind == Kind::kInt32 ? fill_block(block, static_cast<int>(x)) : fill_block(block, x);
}

template <class Bits>
void fill_block_from(void* block, const char* element) {
  Bits bits;
  std::memcpy(&bits, element, sizeof(Bits));
  for (int lane = 0; lane < kBlockLanes; ++lane)
    std::memcpy(static_cast<char*>(block) + lane * sizeof(Bits), &bits, sizeof(Bits));
}

// The operand that an AND or an OR of bools returns unchanged, or -1.
int operand_passed_on(const functions::Program& program, int n, const Range* ranges) {
  const Node& node = program[n];
  const bool is_logic = node.op == TRUEATTN_OP_AND || node.op == TRUEATTN_OP_OR;
  if (!is_logic || node.kind != Kind::kInt32) return -1;
  const i64 neutral = node.op == TRUEATTN_OP_AND ? 1 : 0;
  for (int i = 0; i < 2; ++i) {
    const int other = node.in[1 - i];
    if (ranges[node.in[i]] == Range{neutral, neutral} && ranges[other] == functions::kBools)
      return other;
  }
  return -1;
}

}  // namespace

Routine::Routine(const Problem& p, const functions::Program& program, functions::Axes axes,
                 std::span<const int> results)
    : program_(&program) {
  const int count = static_cast<int>(program.size());
  const DType real = sum_type(p.q.type);
  const functions::Axes by_lane = (axes & functions::kTokens) == functions::kQuery
                                      ? functions::kQuery
                                      : functions::kKey | functions::kDiagonal;
  std::vector<int> last_use(count);
  for (int n = 0; n < count; ++n) {
    for (const int operand : program[n].in) {
      if (operand >= 0) last_use[operand] = n;
    }
  }
  for (const int result : results) last_use[result] = count;
  // Registers are used again, so that a long program stays in the first-level cache.
  std::vector<size_t> free;
  steps_.reserve(count);
  for (const Node& node : program) {
    Step step{nullptr, register_bytes_, (node.axes & by_lane) != 0};
    const bool computes = node.in[0] >= 0;
    if (computes)
      step.instruction =
          instruction_for(node, program[node.in[0]].kind, real, tables_of(p, node.op).type);
    if (step.varies && computes && !free.empty()) {
      step.offset = free.back();
      free.pop_back();
    } else if (!step.varies || node.op != functions::kHoisted) {
      // One block more keeps neighbouring registers out of the same sets of the cache.
      register_bytes_ += sizeof(i64) * (kBlockLanes + (step.varies ? kMaxRunLanes : 0));
    }
    for (const int operand : node.in) {
      if (operand < 0 || last_use[operand] != std::ssize(steps_)) continue;
      last_use[operand] = -1;
      if (steps_[operand].varies && steps_[operand].instruction != nullptr)
        free.push_back(steps_[operand].offset);
    }
    steps_.push_back(step);
  }
}

MachineMemory::MachineMemory(Workspace& w, size_t nodes, size_t register_bytes)
    : registers(w.take<char>(static_cast<i64>(register_bytes))),
      values(w.take<Lanes>(static_cast<i64>(nodes))),
      places(w.take<functions::Layout::OfEntry>(static_cast<i64>(nodes))),
      ranges(w.take<Range>(static_cast<i64>(nodes))),
      settled(w.take<i64>(static_cast<i64>(nodes) * kBlockLanes)),
      runs(w.take<bool>(static_cast<i64>(nodes))) {}

Machine::Machine(const Problem& p, const Entry& b, const Routine& routine,
                 std::span<const HoistedArray> arrays, std::span<const Tangents> directions,
                 const MachineMemory& memory)
    : p_(p), b_(b), routine_(routine), arrays_(arrays), memory_(memory) {
  for (int n = 0; n < std::ssize(routine.steps_); ++n) {
    const Node& node = routine.program()[n];
    void* const own = register_of(n);
    memory.values[n] = {own, routine.steps_[n].varies ? ~0 : 0};
    memory.runs[n] = !node.is_constant();
    if (node.is_load()) {
      const Operand& tables =
          node.value == 0 ? tables_of(p, node.op) : directions[node.value - 1].t_real_tables;
      tables_[node.table_number()] = {tables.address(b), tables.type, tables.stride[0]};
    } else if (node.op == functions::kHoisted) {
      memory.places[n] = arrays[node.value].layout.of(p, b);
    } else if (node.op == TRUEATTN_OP_INTEGER) {
      fill_with_integer(own, node.kind, node.value);
    } else if (node.op == TRUEATTN_OP_REAL) {
      p.q.type == DType::kFloat64 ? fill_block(own, node.real())
                                  : fill_block(own, static_cast<float>(node.real()));
    }
  }
}

void Machine::run(int head, int query, int key, int count) const {
  if (count == 0) return;  // As for a band that sees nothing.
  const Node* const nodes = routine_.program().data();
  const int steps = static_cast<int>(routine_.steps_.size());
  for (int n = 0; n < steps; ++n) {
    if (!memory_.runs[n]) continue;
    const Routine::Step& step = routine_.steps_[n];
    const int op = nodes[n].op;
    const int lanes = step.varies ? count : kBlockLanes;
    if (step.instruction != nullptr) {
      step.instruction(nodes[n], memory_.values, tables_.data(), register_of(n), lanes);
    } else if (op == functions::kHoisted) {
      read_array(n, head, query, key);
    } else if (op == functions::kDistance || (op >= TRUEATTN_OP_BATCH && op <= TRUEATTN_OP_KEY)) {
      count_indices(n, head, query, key, lanes);
    }
  }
}

void Machine::read_array(int node, int head, int query, int key) const {
  const HoistedArray& array = arrays_[routine_.program()[node].value];
  const char* const first =
      array.data + memory_.places[node](head, query, key) * array.element_bytes;
  if (routine_.steps_[node].varies) return point(node, first);
  (array.element_bytes == 4 ? fill_block_from<u32> : fill_block_from<u64>)(register_of(node),
                                                                           first);
}

void Machine::count_indices(int node, int head, int query, int key, int count) const {
  const functions::Indices indices{p_, b_};
  auto* const out = static_cast<i64*>(register_of(node));
  const auto count_from = [&](i64 first) {
    for (int lane = 0; lane < count; ++lane) out[lane] = operations::add<i64>(first, lane);
  };
  switch (routine_.program()[node].op) {
    case TRUEATTN_OP_BATCH:
      return fill_block(out, indices.batch());
    case TRUEATTN_OP_HEAD:
      return fill_block(out, indices.head(head));
    case TRUEATTN_OP_KEY:
      return count_from(indices.key(key));
    case functions::kDistance:
      return count_from(indices.distance(query, key));
    default:
      if (!p_.q_positions.present) return count_from(indices.query(query));
      for (int lane = 0; lane < count; ++lane) out[lane] = indices.query(query + lane);
  }
}

Range Machine::bound(int node, TokenSpan heads, KeyRange queries, KeyRange keys) const {
  const functions::Program& program = routine_.program();
  functions::find_ranges(program, memory_.ranges, [&](const Node& source) {
    return source.is_load()
               ? bound_of_load(source)
               : bound_of_array(static_cast<int>(&source - program.data()), heads, queries, keys);
  });
  return memory_.ranges[node];
}

Machine::Focus Machine::focus(int result, TokenSpan heads, KeyRange queries, KeyRange keys) {
  const functions::Program& program = routine_.program();
  const Range* const ranges = memory_.ranges;
  if (bound(result, heads, queries, keys).is_point()) return {ranges[result], result};
  for (int same = result; same >= 0; same = operand_passed_on(program, same, ranges)) result = same;
  std::fill_n(memory_.runs, program.size(), false);
  memory_.runs[result] = true;
  for (int n = result; n >= 0; --n) {
    const Node& node = program[n];
    if (!memory_.runs[n]) continue;
    if (node.is_constant()) {
      memory_.runs[n] = false;
    } else if (node.kind != Kind::kReal && ranges[n].is_point()) {
      memory_.runs[n] = false;
      i64* const block = memory_.settled + i64{n} * kBlockLanes;
      fill_with_integer(block, node.kind, ranges[n].low);
      memory_.values[n] = {block, 0};
    } else {
      memory_.values[n] = {register_of(n), routine_.steps_[n].varies ? ~0 : 0};
      for (const int operand : node.in) {
        if (operand >= 0) memory_.runs[operand] = true;
      }
    }
  }
  return {ranges[result], result};
}

Range Machine::bound_of_array(int node, TokenSpan heads, KeyRange queries, KeyRange keys) const {
  const HoistedArray& array = arrays_[routine_.program()[node].value];
  const functions::Layout::OfEntry& place = memory_.places[node];
  Range range = functions::kNoIntegers;
  for (int n = 0; n < (place.head_stride == 0 ? 1 : heads.count); ++n) {
    const auto [first, count] = place.of_tile(heads.first + n, queries, keys);
    const DType type = array.element_bytes == 4 ? DType::kInt32 : DType::kInt64;
    range = range.with(range_in({array.data + first * array.element_bytes, type, 1}, count));
  }
  return range;
}

Range Machine::bound_of_load(const Node& node) const {
  constexpr i64 kMostScanned = 1 << 16;
  const Range rows = memory_.ranges[node.in[0]];
  const Range columns = memory_.ranges[node.in[1]];
  if (!rows.is_within({0, node.table.rows - 1}) || !columns.is_within({0, node.table.columns - 1}))
    return node.range;
  const i64 width = columns.high - columns.low + 1;
  if ((rows.high - rows.low + 1) * width > kMostScanned) return node.range;
  const Line table = tables_[node.table_number()].from(node.table.start + columns.low);
  Range range = functions::kNoIntegers;
  for (i64 row = rows.low; row <= rows.high && range != node.range; ++row)
    range = range.with(range_in(table.from(row * node.table.columns), width));
  return range;
}

}  // namespace trueattn::cpu
