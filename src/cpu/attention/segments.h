// Turns segment ids into a range of keys for each query, so that no task looks at another
// segment's tiles, however the ids are numbered.
#pragma once

#include "cpu/attention/unit.h"

namespace trueattn::cpu {

class SegmentKeys {
 public:
  SegmentKeys(const Problem& p, int threads, Workspace& workspace);

  // Sets the problem's `segment_keys`. If every id's keys lie together those say it all, and the
  // ids are dropped.
  void find(PreparedProblem& p) const;

 private:
  struct Run {
    i64 id;
    KeyRange keys;
  };

  // Returns whether every id's keys lie together.
  bool find_in_entry(const Problem& p, const Entry& b, Run* runs) const;

  Operand spans_{};
  int threads_ = 0;
  Run* runs_ = nullptr;  // By worker and key.
};

}  // namespace trueattn::cpu
