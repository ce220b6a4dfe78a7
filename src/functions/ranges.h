// The ranges of nodes. They narrow integers to 32 bits, drop checks of indices, and find the tiles
// that a mask function hides.
#pragma once

#include "functions/node.h"

namespace trueattn::functions {

// Holds every result of an operation on integers in these ranges.
Range range_of(int op, Range x, Range y, Range z);

// Fills in a range for each node. source(node) gives those of loads and of nodes without operands.
template <class Source>
void find_ranges(const Program& program, Range* ranges, const Source& source) {
  for (size_t n = 0; n < program.size(); ++n) {
    const Node& node = program[n];
    const auto operand = [&](int i) { return node.in[i] < 0 ? Range{} : ranges[node.in[i]]; };
    if (node.kind == Kind::kReal || node.is_constant()) {
      ranges[n] = node.range;
    } else if (node.in[0] < 0 || node.is_load()) {
      ranges[n] = source(node);
    } else if (program[node.in[0]].kind == Kind::kReal) {
      ranges[n] = node.range;
    } else {
      ranges[n] = range_of(node.op, operand(0), operand(1), operand(2));
    }
  }
}

}  // namespace trueattn::functions
