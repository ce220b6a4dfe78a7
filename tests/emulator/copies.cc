// cp.async. A copy lands as late as it may: when its thread waits for its group.
#include <cstring>

#include "state.h"

namespace trueattn::emulator {

void copy_async(u32 to, const void* from, int bytes, int source_bytes) {
  if (source_bytes < 0 || source_bytes > bytes) {
    fault("a copy of ", bytes, " bytes is asked to read ", source_bytes);
  }
  read_global(from, source_bytes, bytes);
  begin_shared_write(to, bytes, bytes);
  current->copies.push_back({from, to, bytes, source_bytes, current->open_group});
}

void commit_copies() { ++current->open_group; }

void wait_for_copies(int pending_groups) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < current->open_group - pending_groups; ++copy) {
    u8* to = finish_shared_write(copy->to, copy->bytes);
    std::memset(to, 0, copy->bytes);
    if (copy->source_bytes > 0) std::memcpy(to, copy->from, copy->source_bytes);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace trueattn::emulator
