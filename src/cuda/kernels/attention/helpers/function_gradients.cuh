// From the stored dS back through a score function and its stages, to the tables' gradient.
#pragma once

#include "cuda/kernels/attention/helpers/function_arrays.cuh"
#include "cuda/kernels/attention/helpers/stored_scores.cuh"

namespace trueattn::cuda {

// The place of a term among a share's sums, or -1.
template <class Real>
TRUEATTN_DEVICE i64 place_among(const ShareTarget& share, const FunctionPoint<Real>& at,
                                i64 element) {
  if (share.axes >= 0)
    return functions::Layout(at.p, share.axes).of(at.p, at.b)(at.head, at.query, at.key);
  const i64 place = share.entries.offset(at.b) + element - share.first;
  return element >= 0 && place >= 0 && place < share.count ? place : -1;
}

// The stored dS of one entry and head, and the scores beside it.
template <class Settings>
class StoredPairs {
 public:
  using Real = RealOf<Settings::kType>;
  using Stored = StoredOf<Settings::kType>;

  TRUEATTN_DEVICE StoredPairs(const BackwardArguments& a, const Entry& b, int head)
      : a_(a), b_(b), head_(head), in_slab_(b) {
    repeat<kMaxBatchAxes>([&](int axis) { in_slab_.at[axis] -= a.slab.first_entry.at[axis]; });
  }

  TRUEATTN_DEVICE Stored* gradient(int query, int key) const {
    return at<Stored>(a_.d_scores, query, key);
  }

  // Calls visit(point, dS) unless dS is 0, as it is at every hidden pair.
  template <class Visit>
  TRUEATTN_DEVICE void visit(int query, int key, Visit visit) const {
    const Real d_logit = widen<Settings::kType>(ptx::load_global<Stored>(gradient(query, key)));
    if (d_logit == 0) return;
    const Real score =
        a_.scores.present ? ptx::load_global<Real>(at<Real>(a_.scores, query, key)) : 0;
    visit(FunctionPoint<Real>{a_.problem, b_, head_, query, key, score}, d_logit);
  }

 private:
  template <class T>
  TRUEATTN_DEVICE T* at(const Operand& array, int query, int key) const {
    return element<T>(array, in_slab_, head_ - a_.slab.first_head, query, key - a_.slab.first_key);
  }

  const BackwardArguments& a_;
  const Entry& b_;
  int head_;
  BatchIndex in_slab_;
};

// Calls visit(pairs, queries, keys) for the tiles of a block that are not hidden, without padding.
template <class Settings, class Visit>
TRUEATTN_DEVICE void for_stored_tiles(const StoredScoresParameters& parameters, Visit visit) {
  const BackwardArguments& a = parameters.arguments;
  const TileShape tile = a.summaries.tile;
  const StoredScoresJob<Settings> job(parameters, ptx::block_index());
  const EntryRanges ranges(a.problem, job.b);
  const KeyRange queries{job.first_query, lesser(job.first_query + tile.queries, ranges.q_len)};
  if (queries.empty()) return;
  const QueryTileClasses<true, true, true> classes(a.problem, a.summaries, job.b, job.head,
                                                   job.query_tile);
  const StoredPairs<Settings> pairs(a, job.b, job.head);
  const auto class_of = [&](int n) { return classes.of(n).bits; };
  TileWalk walk(greater(job.first_tile, classes.first_tile()),
                lesser(job.end_tile, classes.end_tile()));
  for (Step step = walk.next(class_of); step.exists(); step = walk.next(class_of))
    visit(pairs, queries,
          KeyRange{step.tile * tile.keys, lesser((step.tile + 1) * tile.keys, ranges.kv_len)});
}

// A thread walks down a column or a diagonal, or a warp along a row, so that the terms for one sum
// meet in a register.
template <class Settings>
TRUEATTN_DEVICE void sum_share(const ShareParameters& in) {
  using Real = RealOf<Settings::kType>;
  const ShareTarget& share = in.share;
  const functions::Axes tokens = share.axes < 0 ? functions::kKey : share.axes & functions::kTokens;
  i64 place = -1;
  Real sum = 0;
  const auto deliver = [&] {
    if (place >= 0) add_exactly(share.sums, place, sum);
    place = -1;
    sum = 0;
  };
  const auto add = [&](const FunctionPoint<Real>& at, Real d_logit) {
    const ShareTerm<Real> term = Settings::share(share.number, at);
    const i64 own = place_among(share, at, term.element);
    if (own != place) deliver();
    place = own;
    sum += d_logit * term.value;
  };
  for_stored_tiles<Settings>(in.stored, [&](const auto& pairs, KeyRange queries, KeyRange keys) {
    if (tokens == functions::kKey || tokens == functions::kDiagonal) {
      const int slant = tokens == functions::kDiagonal ? 1 : 0;
      const int lines = keys.size() + slant * (queries.size() - 1);
      for (int line = ptx::thread_index(); line < lines; line += kHelperThreads) {
        for (int query = queries.begin; query < queries.end; ++query) {
          const int key = keys.begin + line - slant * (queries.end - 1 - query);
          if (keys.contains(key)) pairs.visit(query, key, add);
        }
      }
      return;
    }
    for (int query = queries.begin + ptx::warp_index(); query < queries.end;
         query += kHelperWarps) {
      for (int key = keys.begin + ptx::lane_index(); key < keys.end; key += kWarpSize)
        pairs.visit(query, key, add);
      if (tokens == 0) continue;
      for (int distance = 1; distance < kWarpSize; distance *= 2) {
        sum += ptx::shuffle_xor(sum, distance);
        place = greater(place, ptx::shuffle_xor(place, distance));
      }
      if (ptx::lane_index() != 0) place = -1;
      deliver();
    }
  });
  deliver();
}

// A thread owns an element of an array by pair, and adds the slab's entries and heads in order.
template <class Settings>
TRUEATTN_DEVICE void sum_pair_share(const ShareParameters& in) {
  using Real = RealOf<Settings::kType>;
  const BackwardArguments& a = in.stored.arguments;
  const Problem& p = a.problem;
  const bool by_entry = (in.share.axes & functions::kEntry) != 0;
  const bool by_head = (in.share.axes & functions::kHead) != 0;
  i64 rest = i64{ptx::block_index()} * kHelperThreads + ptx::thread_index();
  const auto next = [&](i64 count) {
    const auto index = static_cast<int>(rest % count);
    rest /= count;
    return index;
  };
  const int key = a.slab.first_key + next(a.slab.keys);
  const int query = next(p.q_len);
  const int first_head = a.slab.first_head + next(by_head ? a.slab.heads : 1);
  const int first_entry = next(by_entry ? a.slab.batch.count() : 1);
  if (rest != 0) return;
  Real* total = nullptr;
  Real sum = 0;
  for (int entry = first_entry; entry < (by_entry ? first_entry + 1 : a.slab.batch.count());
       ++entry) {
    const Entry b = p.entry(a.slab.in_problem(BatchIndex32::of(a.slab.batch, entry)), false);
    for (int head = first_head; head < first_head + (by_head ? 1 : a.slab.heads); ++head) {
      StoredPairs<Settings>(a, b, head)
          .visit(query, key, [&](const FunctionPoint<Real>& at, Real d_logit) {
            sum += d_logit * Settings::share(in.share.number, at).value;
            total = static_cast<Real*>(in.share.sums) + place_among(in.share, at, 0);
          });
    }
  }
  if (total != nullptr) ptx::store_global(total, ptx::load_global<Real>(total) + sum);
}

// Makes the stored dS the bias's gradient.
template <class Settings>
TRUEATTN_DEVICE void apply_function_slope(const StoredScoresParameters& parameters) {
  for_stored_tiles<Settings>(parameters, [&](const auto& pairs, KeyRange queries, KeyRange keys) {
    for (int query = queries.begin + ptx::warp_index(); query < queries.end;
         query += kHelperWarps) {
      for (int key = keys.begin + ptx::lane_index(); key < keys.end; key += kWarpSize) {
        pairs.visit(query, key, [&](const auto& at, auto d_logit) {
          ptx::store_global(pairs.gradient(query, key),
                            narrow<Settings::kType>(d_logit * Settings::slope(at)));
        });
      }
    }
  });
}

template <class Settings>
TRUEATTN_DEVICE void sum_stage_share(const StageParameters& stage) {
  using Real = RealOf<Settings::kType>;
  for_stage_elements<Real>(stage, [&](const FunctionPoint<Real>& at) {
    const ShareTerm<Real> term = Settings::share(stage.share.number, at);
    const i64 place = place_among(stage.share, at, term.element);
    if (place >= 0) add_exactly(stage.share.sums, place, term.value);
  });
}

template <class Settings>
TRUEATTN_DEVICE void round_table_gradient(const TableGradientParameters& in) {
  using Sum = ExactSum<RealOf<Settings::kType>>;
  const i64 n = i64{ptx::block_index()} * kHelperThreads + ptx::thread_index();
  if (n >= in.count) return;
  const i64 entry = (in.first + n) / in.length;
  const i64 element = (in.first + n) % in.length;
  double total = static_cast<const Sum*>(in.of_stages)[n].value();
  if (element >= in.span_first && element < in.span_first + in.span)
    total +=
        static_cast<const Sum*>(in.of_scores)[entry * in.span + element - in.span_first].value();
  store_real(in.result.data, in.result.type, in.result.offset(in.batch.index(entry), element),
             total);
}

}  // namespace trueattn::cuda
