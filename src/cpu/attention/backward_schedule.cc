#include "cpu/attention/backward_schedule.h"

#include <memory>

#include "cpu/attention/key_tile.h"
#include "cpu/matmul/matrix.h"

namespace trueattn::cpu {
namespace {

constexpr int kProducts = 5;
constexpr i64 kTileRows = 96;
constexpr i64 kMostTileRows = kTileRows + kTileRows / 2;
static_assert(kMostTileRows <= i64{kBandRows} * kMostBands);

// Not inlined: in a loop, GCC 14.3 vectorises these four sums and stores the first two twice.
[[gnu::noinline]] void step_over(BackwardUnit& unit, i64 rows, bool shares_d_q) {
  unit.first_row += rows;
  unit.first_row_tile += unit.tiles.row_tiles;
  unit.first_key_tile += unit.tiles.key_tiles;
  unit.first_d_q_row += shares_d_q ? rows : 0;
}

}  // namespace

BackwardTiles::BackwardTiles(const Problem& p, i64 all_rows, int all_keys) {
  rows = static_cast<int>(all_rows <= kMostTileRows ? greater<i64>(all_rows, 1) : kTileRows);
  row_tiles = static_cast<int>(ceil_div(all_rows, rows));
  // Even with no keys, a task must write d_q.
  all_keys = greater(all_keys, 1);
  // Sequences of any length may share a bias, and take turns by key tile.
  const i64 even = ceil_div(all_keys, ceil_div(all_keys, most_tile_keys(p)));
  keys = p.packed ? most_tile_keys(p) : static_cast<int>(round_up(even, kMaxGrain));
  key_tiles = static_cast<int>(ceil_div(all_keys, keys));
}

BackwardTiles BackwardTiles::largest(const Problem& p) {
  return {p, p.packed ? lesser(most_rows(p), kMostTileRows) : most_rows(p), p.kv_len};
}

BackwardSchedule::BackwardSchedule(const Problem& p, const Context& context, Workspace& workspace)
    : unit_count_(unit_count(p)),
      most_row_tiles_(total_rows(p) / kTileRows + unit_count_),
      most_key_tiles_(extents_of(p, "SG").count() / BackwardTiles::largest(p).keys + unit_count_),
      most_threads_(thread_count(context, most_key_tiles_, kProducts * product_operations(p))),
      units_(workspace.take<BackwardUnit>(unit_count_)),
      tasks_(workspace.take<BackwardWork>(most_key_tiles_)),
      split_units_(workspace.take<SplitUnit>(unit_count_)) {
  // Memory that no task touches costs nothing, so a packed call reserves shared sums for all rows.
  constexpr i64 kMostOwnPackedRows = 8192;
  const bool few_units = unit_count_ <= i64{2} * most_threads_;
  own_d_q_rows_ = few_units  ? 0
                  : p.packed ? lesser(most_rows(p), kMostOwnPackedRows)
                             : most_rows(p);
  shared_d_q_rows_ = few_units || p.packed ? total_rows(p)
                     : most_threads_ == 1  ? 0
                                           : most_threads_ * most_rows(p);
}

// The units take turns, so that threads seldom wait for each other.
void BackwardSchedule::add_tile_tasks(i64 first_unit, i64 end_unit) {
  for (int tile = 0;; ++tile) {
    const size_t before = task_count_;
    for (i64 unit = first_unit; unit < end_unit; ++unit) {
      if (tile < units_[unit].tiles.key_tiles) tasks_[task_count_++] = {unit, 1, tile, tile + 1};
    }
    if (task_count_ == before) return;
  }
}

void BackwardSchedule::make(const Problem& p, const Context& context, bool may_bundle) {
  // In whole numbers, so that equal units compare as equal.
  const auto work_of = [&](const Entry& b) {
    return (i64{p.group_size()} * b.queries.count + 1) * (b.keys.count + 1);
  };
  i64 remaining = 0;
  double operations = 0;
  for (i64 entry = 0; entry < p.batch.count(); ++entry) {
    const Entry b = p.entry(entry);
    remaining += p.kv_heads * work_of(b);
    operations +=
        p.kv_heads * product_operations(p, i64{p.group_size()} * b.queries.count, b.keys.count);
  }
  threads_ = thread_count(context, most_threads_, kProducts * operations);
  const i64 task_work = remaining / (i64{kTasksPerThread} * threads_);

  BackwardUnit next{BackwardTiles::largest(p), 0, 0, 0, 0};
  i64 first_split = 0;  // Of the split units whose tasks are still to be added.
  i64 split_row_tiles = 0;
  for (i64 unit = 0; unit < unit_count_;) {
    const Entry b = p.entry(unit / p.kv_heads);
    const i64 rows = i64{p.group_size()} * b.queries.count;
    const i64 units_left = ceil_div(remaining, work_of(b));
    const bool split = threads_ > 1 && units_left <= threads_;
    const i64 most =
        threads_ == 1 ? kMaxBundle : lesser(task_work / work_of(b), units_left - threads_);
    const auto bundle = static_cast<int>(lesser<i64>(
        split || !may_bundle ? 1 : bundle_size(p, rows, most), p.kv_heads - unit % p.kv_heads));
    next.tiles = BackwardTiles(p, rows, b.keys.count);
    // A unit with one key tile has one task either way.
    next.is_split = split && next.tiles.key_tiles > 1;
    if (next.is_split) {
      split_units_[split_count_++] = {unit, split_row_tiles};
      split_row_tiles += next.tiles.row_tiles;
    }
    const bool shares_d_q = split || rows > own_d_q_rows_;
    for (int i = 0; i < bundle; ++i) {
      std::construct_at(units_ + unit + i, next)->first_d_q_row =
          shares_d_q ? next.first_d_q_row : -1;
      step_over(next, rows, shares_d_q);
    }
    if (!split) {
      add_tile_tasks(first_split, unit);
      tasks_[task_count_++] = {unit, bundle, 0, next.tiles.key_tiles};
      first_split = unit + bundle;
    }
    unit += bundle;
    remaining -= bundle * work_of(b);
  }
  add_tile_tasks(first_split, unit_count_);
  key_tiles_ = next.first_key_tile;
  tickets_ = {threads_, static_cast<i64>(task_count_)};
  // A run of units that wait for their neighbours would hold up the next run until its end.
  if (may_bundle)
    tickets_ = Tickets::for_work(threads_, tickets_.tasks, kProducts * operations / 2);
}

}  // namespace trueattn::cpu
