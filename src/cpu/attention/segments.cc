#include "cpu/attention/segments.h"

#include <algorithm>

#include "cpu/threads.h"

namespace trueattn::cpu {

SegmentKeys::SegmentKeys(const Problem& p, int threads, Workspace& workspace) {
  if (!p.q_segment_ids.present) return;
  spans_ = take_operand(workspace, p, "T", DType::kInt64, sizeof(KeyRange));
  threads_ = static_cast<int>(clamped<i64>(extents_of(p, "T").batch.count(), 1, threads));
  runs_ = workspace.take<Run>(i64{threads_} * p.kv_len);
}

bool SegmentKeys::find_in_entry(const Problem& p, const Entry& b, Run* runs) const {
  const EntryRanges ranges(p, b);
  Run* end = runs;
  for (int key = 0; key < ranges.kv_len; ++key) {
    const i64 id = p.kv_segment_ids.integer(b, key);
    if (end == runs || end[-1].id != id) *end++ = {id, {key, key}};
    end[-1].keys.end = key + 1;
  }
  std::sort(runs, end, [](const Run& x, const Run& y) {
    return x.id != y.id ? x.id < y.id : x.keys.begin < y.keys.begin;
  });

  bool together = true;
  KeyRange keys{};
  for (int query = 0; query < ranges.q_len; ++query) {
    const i64 id = p.q_segment_ids.integer(b, query);
    if (query == 0 || id != p.q_segment_ids.integer(b, query - 1)) {
      const Run* const first = std::ranges::lower_bound(runs, end, id, {}, &Run::id);
      const Run* const last = std::ranges::upper_bound(runs, end, id, {}, &Run::id);
      keys = first == last ? KeyRange{} : KeyRange{first->keys.begin, last[-1].keys.end};
      together = together && last - first <= 1;
    }
    static_cast<KeyRange*>(spans_.data)[spans_.offset(b, query)] = keys;
  }
  return together;
}

void SegmentKeys::find(PreparedProblem& p) const {
  if (!spans_.present) return;
  std::atomic<bool> together = true;
  parallel_for(threads_, Subnormals::kKeep, p.batch.count(), [&](i64 entry, int worker) {
    if (!find_in_entry(p, p.entry(entry), runs_ + i64{worker} * p.kv_len)) together = false;
  });
  p.segment_keys = spans_;
  if (together) p.q_segment_ids = p.kv_segment_ids = {};
}

}  // namespace trueattn::cpu
