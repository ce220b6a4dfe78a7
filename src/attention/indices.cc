#include "attention/indices.h"

#include <string>

#include "base/error.h"
#include "formulas/attention/sequences.h"

namespace trueattn {
namespace {

// Each of these returns what is wrong, or nothing.

std::string fault_of_starts(const char* name, const Operand& starts, const BatchIndex& pack,
                            i64 sequences, int tokens) {
  for (i64 n = 0; starts.present && n <= sequences; ++n) {
    if (start_is_in_order(starts, pack, n, tokens)) continue;
    return concat(name, "[", n, "] is ", starts.integer(pack, n),
                  "; expected cumulative counts that never decrease, from 0 to the ", tokens,
                  " tokens");
  }
  return {};
}

std::string fault_of_entry(const Problem& p, const EntryContents& contents) {
  if (!contents.fits(p)) {
    return concat("sequence ", contents.whole.at[3], " has ", contents.q_len, " queries and ",
                  contents.kv_len, " keys, but the ", p.bias.present ? "bias" : "mask",
                  " is too short: expected at most ", p.q_len, " and ", p.kv_len);
  }
  const PageTable table(p, contents.whole);
  for (int index = 0; index < contents.pages(p); ++index) {
    if (PageTable::exists(p, table.stored(p, index))) continue;
    return concat("page_table holds ", table.stored(p, index), " at place ", index, " of entry ",
                  p.batch.flat(contents.whole), ", which has ", contents.kv_len,
                  " keys; expected a page from 0 to ", p.pages.count - 1);
  }
  return {};
}

// Calls visit(flat entry, its sequence, whether it is faulty).
template <class Visit>
void for_each_entry(const Problem& p, bool throws, const Visit& visit) {
  const auto is_fault = [&](const std::string& fault) {
    if (throws && !fault.empty()) fail_value(fault);
    return !fault.empty();
  };
  const i64 sequences = p.batch.sequences();
  for (i64 pack = 0; pack < p.batch.packs().count(); ++pack) {
    BatchIndex b = p.batch.packs().index(pack);
    const bool bad_starts =
        is_fault(fault_of_starts("q_starts", p.q_starts, b, sequences, p.q_tokens)) ||
        is_fault(fault_of_starts("kv_starts", p.kv_starts, b, sequences, p.kv_tokens));
    for (b.at[3] = 0; b.at[3] < sequences; ++b.at[3]) {
      if (bad_starts) {
        visit(p.batch.flat(b), Sequence{}, true);
        continue;
      }
      const EntryContents contents(p, b);
      const bool faulty = is_fault(fault_of_entry(p, contents));
      visit(p.batch.flat(b), contents.sequence(p, faulty), faulty);
    }
  }
}

}  // namespace

void check_indices(const Problem& p) {
  if (!p.packed && !p.paged()) return;
  for_each_input(
      [](const InputSpec& spec, const Operand& x) {
        const bool is_read = spec.role == Role::kLayout || spec.ring == RingRule::kQueryCount ||
                             spec.ring == RingRule::kKeyCount;
        if (is_read && x.present && !x.empty && x.data == nullptr)
          fail_value(spec.keyword, " has no data; expected its values, on the CPU");
      },
      p);
  for_each_entry(p, true, [](i64 /*entry*/, Sequence /*sequence*/, bool /*faulty*/) {});
}

void read_entries(const Problem& p, std::span<Sequence> sequences, std::span<bool> faulty) {
  for_each_entry(p, !p.nan_for_bad_indices, [&](i64 entry, Sequence sequence, bool is_faulty) {
    faulty[entry] = is_faulty;
    if (p.packed) sequences[entry] = sequence;
  });
}

}  // namespace trueattn
