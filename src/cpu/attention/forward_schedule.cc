#include "cpu/attention/forward_schedule.h"

#include <cmath>

#include "cpu/attention/few_rows.h"
#include "formulas/attention/sequences.h"

namespace trueattn::cpu {
namespace {

constexpr int kProducts = 2;
// Blocks of whole strips could leave one thread a strip more in each of its few turns.
constexpr int kRowGrain = kStripRows / 3;

int chunks_in(int keys) { return static_cast<int>(ceil_div(keys, kChunkKeys)); }

}  // namespace

ForwardSchedule::ForwardSchedule(const Problem& p, const Context& context, Workspace& workspace,
                                 Rows kind)
    : kv_heads_(p.kv_heads),
      entries_(most_rows(p) > 0 ? p.batch.count() : 0),
      shares_(workspace.take<Share>(entries_)) {
  const i64 units = entries_ * kv_heads_;
  const i64 rows = most_rows(p);
  const bool may_split =
      kind == Rows::kMaySplit && chunks_in(p.kv_len) > 1 && (p.packed || rows <= kStripRows);
  const i64 most_tasks =
      (total_rows(p) / kStripRows + units) * (may_split ? chunks_in(p.kv_len) : 1);
  most_threads_ = thread_count(context, most_tasks, kProducts * product_operations(p));
  const int bundle = bundle_size(p, p.packed ? 1 : rows, kMaxBundle);
  most_task_rows_ = static_cast<int>(clamped<i64>(rows * bundle, 1, i64{kMaxStrips} * kStripRows));
  if (!may_split || most_threads_ == 1) return;
  // Only an entry with a large share of the work is split, and a pack has few with several chunks.
  const i64 split_units = lesser(units, i64{kTasksPerThread} * most_threads_ * kMaxBundle);
  i64 parts = split_units * chunks_in(p.kv_len);
  if (p.packs_keys())
    parts = lesser(parts, p.batch.packs().count() * kv_heads_ * 2 * chunks_in(p.kv_tokens));
  // A packed call's sizes are loose bounds. Entries whose parts do not fit stay whole.
  constexpr i64 kMostPartElements = i64{8} << 20;
  most_part_rows_ =
      lesser(parts * lesser<i64>(rows, kStripRows), kMostPartElements / (p.v_dim + kMaxLanes));
}

ForwardSchedule::Share ForwardSchedule::share_out(const Problem& p, i64 rows, int keys,
                                                  double wanted_tasks) const {
  Share share{tasks_, part_rows_, 0, 1, 1, 1};
  if (rows == 0) return share;
  // Large blocks pack the keys less often; small ones even out the threads' loads.
  const i64 strips = ceil_div(rows, kStripRows);
  const auto for_balance = static_cast<i64>(std::ceil(wanted_tasks / kv_heads_));
  const i64 blocks = clamped(for_balance, ceil_div(strips, kMaxStrips), strips);
  share.block_rows = static_cast<int>(lesser(round_up(ceil_div(rows, blocks), kRowGrain), rows));
  share.blocks = ceil_div(rows, share.block_rows);

  const int widest = bundle_size(p, rows, most_task_rows_ / share.block_rows);
  const bool parts_fit = part_rows_ + rows * kv_heads_ * chunks_in(keys) <= most_part_rows_;
  if (strips == 1 && keys > 0 && wanted_tasks * widest > kv_heads_ && parts_fit)
    share.chunks = chunks_in(keys);
  const auto unbundled = static_cast<double>(kv_heads_ * share.blocks * share.chunks);
  share.bundle = bundle_size(
      p, rows,
      static_cast<i64>(wanted_tasks * widest <= unbundled ? widest : unbundled / wanted_tasks));
  // Reading in place gains more from a wide bundle than from spare tasks, if all threads get as
  // many.
  for (int wider = share.bundle + 1; entries_ == 1 && rows <= kFewRows && wider <= widest;
       ++wider) {
    if (kv_heads_ % wider == 0 && kv_heads_ / wider % threads_ == 0) share.bundle = wider;
  }
  return share;
}

void ForwardSchedule::make(const Problem& p, const Context& context) {
  const auto for_each_entry = [&](const auto& visit) {
    for (i64 entry = 0; entry < entries_; ++entry) {
      const Entry b = p.entry(entry);
      const i64 rows = i64{p.group_size()} * b.queries.count;
      const int keys = EntryRanges::length(p.kv_lengths, b, b.keys.count);
      visit(entry, rows, keys, rows == 0 ? 0 : kv_heads_ * product_operations(p, rows, keys));
    }
  };
  double total = 0;
  for_each_entry([&](i64 /*entry*/, i64 /*rows*/, int /*keys*/, double work) { total += work; });
  threads_ = thread_count(context, most_threads_, kProducts * total);
  for_each_entry([&](i64 entry, i64 rows, int keys, double work) {
    // Rounding must not turn an even share of the tasks into one more.
    constexpr double kSlack = 0.999;
    const double wanted = threads_ == 1 ? 0 : kSlack * kTasksPerThread * threads_ * work / total;
    const Share& share = shares_[entry] = share_out(p, rows, keys, wanted);
    tasks_ += kv_heads_ / share.bundle * share.blocks * share.chunks;
    if (share.chunks > 1) part_rows_ += rows * kv_heads_ * share.chunks;
  });
  tickets_ = Tickets::for_work(threads_, tasks_, total);
}

ForwardTask ForwardSchedule::task_at(i64 entry, int kv_head, i64 block, int chunk) const {
  const Share& share = shares_[entry];
  const i64 part_step = i64{share.chunks} * share.block_rows;
  return {entry * kv_heads_ + kv_head,
          share.bundle,
          block * share.block_rows,
          share.block_rows,
          chunk,
          share.chunks,
          share.first_part + kv_head * part_step + i64{chunk} * share.block_rows,
          part_step};
}

ForwardTask ForwardSchedule::task(i64 index) const {
  const i64 entry =
      last_that_starts_by(index, entries_, [&](i64 n) { return shares_[n].first_task; });
  const Share& share = shares_[entry];
  const i64 own = index - share.first_task;
  // Last rows first: under a causal mask they take longest.
  return task_at(entry, static_cast<int>(own / share.chunks / share.blocks) * share.bundle,
                 share.blocks - 1 - own / share.chunks % share.blocks,
                 static_cast<int>(own % share.chunks));
}

ForwardTask ForwardSchedule::first_task_of(i64 unit) const {
  return task_at(unit / kv_heads_, static_cast<int>(unit % kv_heads_), 0, 0);
}

}  // namespace trueattn::cpu
