// The interpreter's instructions. Each applies one operation to a run of lanes.
#pragma once

#include "cpu/line.h"
#include "functions/node.h"

namespace trueattn::cpu {

// Instructions read and write whole blocks.
constexpr int kBlockLanes = 16, kMaxRunLanes = 256;

// A value for each lane, or one block of equal values that stands for all.
struct Lanes {
  const void* data;
  int mask;  // All ones, or 0.

  template <class T>
  const T* at(int lane) const {
    return static_cast<const T*>(data) + (lane & mask);
  }
};

// `values` are those of the program's nodes. `tables` are an entry's, by Node::table_number.
// `count` is at least 1.
using Instruction = void (*)(const functions::Node& node, const Lanes* values, const Line* tables,
                             void* out, int count);

// `operand` is the kind of the node's first operand.
Instruction instruction_for(const functions::Node& node, functions::Kind operand, DType real,
                            DType table);

// Of at least one integer or bool.
functions::Range range_in(const Line& line, i64 count);

// From lanes of 0 and 1.
void narrow_to_bytes(Lanes bools, int count, u8* bytes);

}  // namespace trueattn::cpu
