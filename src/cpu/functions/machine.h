// The interpreter. It runs a program on one row of pairs at a time, so that choosing an instruction
// costs little beside running it.
#pragma once

#include <span>

#include "base/context.h"
#include "cpu/functions/instructions.h"
#include "functions/plan.h"

namespace trueattn::cpu {

struct HoistedArray {
  functions::Layout layout;
  int element_bytes;
  char* data = nullptr;  // With room after its end for the rest of a tile's vectors.
};

// A program with its instructions and registers.
class Routine {
 public:
  // Lanes stand for queries if those are the only tokens of `axes`, and else for keys. The values
  // of the `results` last until the next run.
  Routine(const Problem& p, const functions::Program& program, functions::Axes axes,
          std::span<const int> results);

  const functions::Program& program() const { return *program_; }
  size_t register_bytes() const { return register_bytes_; }

 private:
  friend class Machine;

  struct Step {
    Instruction instruction;  // Null for a node without operands.
    size_t offset;            // Of its register.
    bool varies;
  };

  const functions::Program* program_;
  std::vector<Step> steps_;
  size_t register_bytes_ = 0;
};

// What one machine at a time works in.
struct MachineMemory {
  char* registers;
  Lanes* values;
  functions::Layout::OfEntry* places;
  functions::Range* ranges;
  i64* settled;  // A block for each node.
  bool* runs;

  MachineMemory(Workspace& w, size_t nodes, size_t register_bytes);
};

// A routine at work on one batch entry.
class Machine {
 public:
  Machine(const Problem& p, const Entry& b, const Routine& routine,
          std::span<const HoistedArray> arrays, std::span<const Tangents> directions,
          const MachineMemory& memory);

  // For `count` lanes from this pair on. The score and the gradients must have been given.
  void run(int head, int query, int key, int count) const;

  // Sets a node without operands to these values, or returns where to write them.
  void point(int node, const void* values) const { memory_.values[node].data = values; }
  void* register_of(int node) const { return memory_.registers + routine_.steps_[node].offset; }

  Lanes operator[](int node) const { return memory_.values[node]; }

  // Holds the node's value at all these pairs.
  functions::Range bound(int node, TokenSpan heads, KeyRange queries, KeyRange keys) const;

  // Until the next such call, runs are among these pairs and give only the bool `result`. They skip
  // what the ranges of the values there settle.
  struct Focus {
    functions::Range range;  // Of the result.
    int node;                // It has the result's value, unless the range is a point.
  };
  Focus focus(int result, TokenSpan heads, KeyRange queries, KeyRange keys);

 private:
  void read_array(int node, int head, int query, int key) const;
  void count_indices(int node, int head, int query, int key, int count) const;
  functions::Range bound_of_array(int node, TokenSpan heads, KeyRange queries, KeyRange keys) const;
  functions::Range bound_of_load(const functions::Node& node) const;

  const Problem& p_;
  const Entry& b_;
  const Routine& routine_;
  std::span<const HoistedArray> arrays_;
  MachineMemory memory_;
  std::array<Line, functions::kTableKinds + kMaxDirections> tables_;
};

}  // namespace trueattn::cpu
