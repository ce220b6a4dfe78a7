// How the backward pass is cut into tiles and tasks.
//
// A task takes a whole unit, key tile by key tile, so that its d_q stays in one core's cache. A
// unit that the other threads would have to wait for is split into one task for each key tile. Both
// add in one order.
#pragma once

#include "cpu/attention/unit.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

// What decides the order of sums. It follows from one unit's sizes alone.
struct BackwardTiles {
  int rows, keys;  // In a tile.
  int row_tiles, key_tiles;

  BackwardTiles(const Problem& p, i64 all_rows, int all_keys);

  // The largest tiles that any unit has.
  static BackwardTiles largest(const Problem& p);
};

// A unit's tiles, and where its rows and tiles start among all.
struct BackwardUnit {
  BackwardTiles tiles;
  i64 first_row, first_row_tile, first_key_tile;
  i64 first_d_q_row;  // In the shared sums, or -1 if its worker's own serve.
  bool is_split = false;
};

// `first_task` counts the row tiles of the split units before it.
struct SplitUnit {
  i64 unit, first_task;
};

struct BackwardWork {
  i64 unit;
  int units;
  int first_tile, end_tile;  // Of keys.
};

class BackwardSchedule {
 public:
  BackwardSchedule(const Problem& p, const Context& context, Workspace& workspace);

  // What buffers must allow for.
  int most_threads() const { return most_threads_; }
  i64 most_row_tiles() const { return most_row_tiles_; }
  i64 most_key_tiles() const { return most_key_tiles_; }
  i64 own_d_q_rows() const { return own_d_q_rows_; }
  i64 shared_d_q_rows() const { return shared_d_q_rows_; }

  // Reads the entries' sizes. The rest holds after this. Unless `may_bundle`, units wait for their
  // neighbours, and a thread takes one at a time.
  void make(const Problem& p, const Context& context, bool may_bundle);

  const Tickets& tickets() const { return tickets_; }
  std::span<const BackwardUnit> units() const { return {units_, static_cast<size_t>(unit_count_)}; }
  std::span<const SplitUnit> split_units() const { return {split_units_, split_count_}; }
  i64 key_tiles() const { return key_tiles_; }
  // A task waits only for earlier key tiles of its unit and for its key tile in earlier units. Both
  // come before it.
  std::span<const BackwardWork> tasks() const { return {tasks_, task_count_}; }

 private:
  void add_tile_tasks(i64 first_unit, i64 end_unit);

  i64 unit_count_, most_row_tiles_, most_key_tiles_;
  int most_threads_;
  i64 own_d_q_rows_, shared_d_q_rows_;
  BackwardUnit* units_;
  BackwardWork* tasks_;
  SplitUnit* split_units_;

  int threads_ = 1;
  size_t task_count_ = 0, split_count_ = 0;
  i64 key_tiles_ = 0;
  Tickets tickets_;
};

}  // namespace trueattn::cpu
