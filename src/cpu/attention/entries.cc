#include "cpu/attention/entries.h"

#include <algorithm>
#include <cmath>

#include "attention/indices.h"

namespace trueattn::cpu {
namespace {

// Elements at even and odd places of the last axis get the two values.
void fill(const Operand& x, const BatchIndex& b, std::array<i64, 3> begin, std::array<i64, 3> end,
          std::array<double, 2> values) {
  for (i64 i = begin[0]; i < end[0]; ++i) {
    for (i64 j = begin[1]; j < end[1]; ++j) {
      for (i64 k = begin[2]; k < end[2]; ++k)
        store_real(x.data, x.type, x.offset(b, i, j, k), values[k % 2]);
    }
  }
}

}  // namespace

Entries::Entries(const Problem& p, Workspace& workspace)
    : count_(p.packed || p.paged() ? p.batch.count() : 0),
      sequences_(workspace.take<Sequence>(p.packed ? p.batch.count() : 0)),
      faulty_(workspace.take<bool>(static_cast<i64>(count_))) {}

const Sequence* Entries::read(const Problem& p) const {
  if (p.packed || p.paged())
    read_entries(p, {sequences_, p.packed ? count_ : 0}, {faulty_, count_});
  return sequences_;
}

void Entries::fill_tokens(const Problem& p, const Operand& x, std::string_view axes,
                          std::array<double, 2> padding) const {
  if (!x.present || x.empty) return;
  const Extents extents = extents_of(p, axes);
  const size_t axis = axes.find_first_of("TS");
  const auto fill_range = [&](const BatchIndex& b, i64 first, i64 last, bool faulty) {
    std::array<i64, 3> begin{};
    std::array<i64, 3> end = extents.size;
    begin[axis] = first;
    end[axis] = last;
    if (first < last) fill(x, b, begin, end, faulty ? std::array<double, 2>{NAN, NAN} : padding);
  };
  for (i64 index = 0; index < extents.batch.count(); ++index) {
    const BatchIndex b = extents.batch.index(index);
    if (!p.packed) {
      if (faulty_[index]) fill_range(b, 0, extents.size[axis], true);
      continue;
    }
    // The tokens from the end of one sequence to the start of the next.
    i64 end = 0;
    bool faulty = false;
    for (i64 entry = index * p.batch.sequences(); entry < (index + 1) * p.batch.sequences();
         ++entry) {
      const TokenSpan span = axes[axis] == 'T' ? sequences_[entry].queries : sequences_[entry].keys;
      fill_range(b, end, span.first, faulty);
      end = span.first + span.count;
      faulty = faulty_[entry];
    }
    fill_range(b, end, extents.size[axis], faulty);
  }
}

void Entries::finish(const Problem& p, const Outputs& outputs, double empty_lse) const {
  if (!p.packed && !p.paged()) return;
  fill_tokens(p, outputs.out, "THE", {0, 0});
  fill_tokens(p, outputs.out_residue, "THE", {0, 0});
  fill_tokens(p, outputs.lse, "HT", {empty_lse, 0});
  fill_tokens(p, outputs.row_stats, "HT2", {-HUGE_VAL, 0});
}

void Entries::finish(const Problem& p, const Gradients& gradients) const {
  if (!p.packed && !p.paged()) return;
  const bool any_faulty = std::any_of(faulty_, faulty_ + count_, std::identity());
  for_each_gradient(
      [&](const InputSpec& spec, const Operand& x) {
        if (spec.role == Role::kMatmul) return fill_tokens(p, x, spec.axes, {0, 0});
        if (!any_faulty || !x.present || x.empty) return;
        const Extents own = extents_of(p, spec.axes).stored_by(x);
        for (i64 entry = 0; entry < own.batch.count(); ++entry)
          fill(x, own.batch.index(entry), {}, own.size, {NAN, NAN});
      },
      gradients);
}

}  // namespace trueattn::cpu
