// How the forward pass is cut into tasks. No choice here changes a bit: a row folds its key tiles
// within fixed chunks, each from the empty state, and adds the chunks up in order.
#pragma once

#include "cpu/attention/unit.h"
#include "cpu/threads.h"

namespace trueattn::cpu {

constexpr int kChunkKeys = 1024;

// Rows go through the products in strips; a task is a block of strips that share packed keys.
constexpr int kStripRows = 48;
constexpr int kMaxStrips = 16;

inline int strips_in(std::span<const Row> block) {
  return static_cast<int>(ceil_div(std::ssize(block), kStripRows));
}

inline std::span<const Row> strip_of(std::span<const Row> block, int strip) {
  const std::span<const Row> rest = block.subspan(size_t{kStripRows} * strip);
  return rest.first(lesser<size_t>(rest.size(), kStripRows));
}

struct ForwardTask {
  i64 unit;  // The first of its bundle.
  int bundle;
  i64 first_row;
  int rows;
  // Decoding has too few rows to share out, so its tasks may take one chunk each. The sums of the
  // i-th unit then go to the rows from `part + i * part_step` on. Else `chunks` is 1.
  int chunk, chunks;
  i64 part, part_step;
};

class ForwardSchedule {
 public:
  // Whether a row's chunks may be separate tasks.
  enum class Rows { kMaySplit, kWhole };

  ForwardSchedule(const Problem& p, const Context& context, Workspace& workspace,
                  Rows kind = Rows::kMaySplit);

  // What buffers must allow for.
  int most_threads() const { return most_threads_; }
  int most_task_rows() const { return most_task_rows_; }  // Of all its units.
  i64 most_part_rows() const { return most_part_rows_; }

  // Reads the entries' lengths. The rest holds after this.
  void make(const Problem& p, const Context& context);

  const Tickets& tickets() const { return tickets_; }
  bool has_parts() const { return part_rows_ > 0; }

  ForwardTask task(i64 index) const;
  // That of the unit's first rows and chunk, as if it led a bundle.
  ForwardTask first_task_of(i64 unit) const;

 private:
  // What each unit of an entry is cut into.
  struct Share {
    i64 first_task, first_part;
    i64 blocks;
    int block_rows, bundle, chunks;
  };

  Share share_out(const Problem& p, i64 rows, int keys, double wanted_tasks) const;
  ForwardTask task_at(i64 entry, int kv_head, i64 block, int chunk) const;

  int kv_heads_;
  i64 entries_;
  int most_threads_, most_task_rows_;
  i64 most_part_rows_ = 0;
  Share* shares_;

  int threads_ = 1;
  i64 tasks_ = 0, part_rows_ = 0;
  Tickets tickets_;
};

}  // namespace trueattn::cpu
