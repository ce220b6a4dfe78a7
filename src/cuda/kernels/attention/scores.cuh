// The score policy on a warp's fragment, in either orientation.
#pragma once

#include "cuda/kernels/attention/functions.cuh"
#include "cuda/kernels/attention/mask_bits.cuh"
#include "cuda/kernels/attention/query_info.cuh"
#include "cuda/kernels/attention/softmax.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"
#include "formulas/attention/score.h"

namespace trueattn::cuda {

#include "formulas/attention/score.inl"

template <class RealType>
struct DeviceMath {
  using Real = RealType;
  using V = Real;

  TRUEATTN_DEVICE static V splat(Real x) { return x; }
  TRUEATTN_DEVICE static V tanh(V x) { return ptx::tanh(x); }
  TRUEATTN_DEVICE static V abs(V x) { return ptx::abs(x); }
  TRUEATTN_DEVICE static V fma(V a, V b, V c) { return ptx::fma(a, b, c); }
  TRUEATTN_DEVICE static V chain(V x, V y) { return op::chain(x, y); }
  TRUEATTN_DEVICE static V distance(int position, int key) {
    return static_cast<Real>(position - key);
  }
  template <class Function>
  TRUEATTN_DEVICE static V for_keys(int key, Function function) {
    return function(key);
  }
};

struct HeadAndQuery {
  int head, query;
};

// Where a fragment of scores lies. The functions let a kernel keep each index wherever it likes,
// and run only where they are needed.
template <bool OneHead, class Info, class GetEntry, class Locate, class MaskWord>
struct FragmentPlace {
  static constexpr bool kOneHead = OneHead;

  Info info;
  int first_row;   // Of the fragment's queries, in `info`.
  int first_key;   // In the call.
  GetEntry entry;  // entry() is the Entry.
  Locate locate;   // locate(row of `info`) is its HeadAndQuery in the call.
  // mask_word(row of `info`, n) is the n-th word of MaskBits, counted from that of `first_key`.
  MaskWord mask_word;
};

template <bool OneHead, class Info, class GetEntry, class Locate, class MaskWord>
TRUEATTN_DEVICE FragmentPlace<OneHead, Info, GetEntry, Locate, MaskWord> fragment_place(
    Info info, int first_row, int first_key, GetEntry entry, Locate locate, MaskWord mask_word) {
  return {info, first_row, first_key, entry, locate, mask_word};
}

template <class Settings, class Real>
TRUEATTN_DEVICE void apply_score_function(const FunctionPoint<Real>& at, bool is_past_end,
                                          const BackwardArguments* keeper, Real& logit,
                                          Real& slope) {
  if constexpr (Settings::kKeepsScores) {
    if (keeper != nullptr && !is_past_end) {
      BatchIndex b = at.b;
      repeat<kMaxBatchAxes>([&](int axis) { b.at[axis] -= keeper->slab.first_entry.at[axis]; });
      ptx::store_global(element<Real>(keeper->scores, b, at.head - keeper->slab.first_head,
                                      at.query, at.key - keeper->slab.first_key),
                        at.score);
    }
  }
  // A bias of -inf hides its pair, and a row past the end must get no weight, whatever they give.
  const bool is_hidden =
      (Settings::kBias && logit == -infinity<Real>()) || (Settings::kHasSlope && is_past_end);
  logit = is_hidden ? -infinity<Real>() : Settings::score(at);
  if constexpr (Settings::kHasSlope) slope *= Settings::slope(at);
}

// What `to_logits` knows of a pair.
template <class Real>
struct PairScore {
  typename ScorePolicy<DeviceMath<Real>>::Logit score;  // Before any function.
  Real logit;
  Real distance;           // If there are ALiBi slopes.
  FunctionPoint<Real> at;  // If there is a function.
};

struct IgnorePairs {
  template <class Real>
  TRUEATTN_DEVICE void operator()(int /*q*/, int /*k*/, const PairScore<Real>& /*pair*/) const {}
};

// Turns dot products into logits, and sets `slopes` if the terms have any. load_bias(column) gives
// the bias of 16 columns, so that it needs few registers. A forward pass leaves this out if
// Settings::kRawScores. One of the warps that compute a fragment passes its arguments as `keeper`.
// It calls observe(query slot, key slot, PairScore) for each pair.
template <class Settings, class F, class Place, class LoadBias, class Observe = IgnorePairs>
TRUEATTN_DEVICE void to_logits(F& scores, F& slopes, const Problem& p,
                               const Scales<typename F::Real>& scales, const Place& place,
                               LoadBias load_bias, const BackwardArguments* keeper = nullptr,
                               Observe observe = {}) {
  using Policy = ScorePolicy<DeviceMath<typename F::Real>>;
  using Part = typename F::template WithColumns<16>;
  const Policy policy(p, {Settings::kScoreTerms}, scales.inner, scales.softcap);
  typename Policy::Head head{};
  typename Policy::Query queries[F::kQuerySlots] = {};
  Entry b{};
  if constexpr (Settings::kNeedsPlace) b = place.entry();
  const auto describe = [&](int q) {
    const int row = place.first_row + F::query(q);
    const HeadAndQuery at = place.locate(row);
    if (q == 0 || !Place::kOneHead) head = policy.head(b, at.head);
    queries[q] = policy.query({b, at.head, at.query, place.info.position(row)}, head);
  };
  repeat<F::kColumns / 16>([&](int n) {
    Part bias{};
    if constexpr (Settings::kBias) bias = load_bias(n * 16);
    Part::for_pairs([&](int part_q, int part_k) {
      const int q = part_q + (F::kTransposed ? n * Part::kColumnSlots : 0);
      const int k = part_k + (F::kTransposed ? 0 : n * Part::kColumnSlots);
      if constexpr (Settings::kNeedsPlace) {
        if (k == 0) describe(q);
      }
      const int key = place.first_key + F::key(k);
      const auto score =
          policy.logit(scores.pair(q, k), bias.pair(part_q, part_k), queries[q], key);
      const QueryPlace& row = queries[q].at;
      const auto at = point_near(p, b, row.head, row.query, key, score.value);
      auto logit = score;
      if constexpr (Settings::kScoreFunction) {
        apply_score_function<Settings>(at, row.query >= b.queries.count || key >= b.keys.count,
                                       keeper, logit.value, logit.slope);
      }
      observe(
          q, k,
          PairScore<typename F::Real>{score, logit.value, Policy::distance(queries[q], key), at});
      scores.pair(q, k) = logit.value;
      if constexpr (Settings::kHasSlope) slopes.pair(q, k) = logit.slope;
    });
  });
}

// From the logits' gradients to those of the dot products, but for the scale.
template <class Settings, class F>
TRUEATTN_DEVICE void apply_slopes(F& gradients, const F& slopes) {
  F::for_pairs([&](int q, int k) {
    auto& x = gradients.pair(q, k);
    x = Settings::kScoreFunction ? op::chain(x, slopes.pair(q, k)) : x * slopes.pair(q, k);
  });
}

// A fragment for `hide_invisible`.
template <class Settings, class F, class Place>
struct HidingFragment {
  F& scores;
  typename F::Real hidden;
  const Problem& p;
  const Place& place;

  TRUEATTN_DEVICE int row(int q) const { return place.first_row + F::query(q); }

  TRUEATTN_DEVICE void hide_unless(bool visible, int q, int k) {
    scores.pair(q, k) = visible ? scores.pair(q, k) : hidden;
  }

  TRUEATTN_DEVICE void hide_outside_ranges() {
    const int origin = place.first_key + F::lane_key();
    repeat<F::kQuerySlots>([&](int q) {
      const KeyRange range = place.info.keys(row(q));
      const KeyRange steps{range.begin - origin, range.end - origin};
      repeat<F::kKeySlots>([&](int k) { hide_unless(steps.contains(F::key_step(k)), q, k); });
    });
  }

  TRUEATTN_DEVICE void hide_other_segments() {
    const Entry b = place.entry();
    const char* const ids = p.kv_segment_ids.address(b);
    const bool wide = p.kv_segment_ids.type == DType::kInt64;
    const i64 stride = p.kv_segment_ids.stride[0] * (wide ? 8 : 4);
    const auto query_segment = [&](int q) { return place.info.segment(row(q)); };
    const auto key_segment = [&](int k) -> i64 {
      const char* id = ids + lesser(place.first_key + F::key(k), b.keys.count - 1) * stride;
      return wide ? ptx::load_read_only<i64>(id) : ptx::load_read_only<int>(id);
    };
    // The ids of a thread's many columns would spill if they were loaded together, so a loop
    // reduces them to a bit for each pair.
    constexpr bool kRowsAreQueries = F::kQuerySlots <= F::kKeySlots;
    constexpr int kRows = kRowsAreQueries ? F::kQuerySlots : F::kKeySlots;
    constexpr int kColumns = F::kQuerySlots + F::kKeySlots - kRows;
    static_assert(kColumns <= 32);
    i64 of_row[kRows];
    u32 equal[kRows] = {};
    repeat<kRows>([&](int i) { of_row[i] = kRowsAreQueries ? query_segment(i) : key_segment(i); });
#pragma unroll 2
    for (int j = 0; j < kColumns; ++j) {
      const i64 of_column = kRowsAreQueries ? key_segment(j) : query_segment(j);
      repeat<kRows>([&](int i) { equal[i] |= (of_row[i] == of_column ? 1U : 0U) << j; });
    }
    F::for_pairs([&](int q, int k) {
      const u32 bit = kRowsAreQueries ? equal[q] >> k : equal[k] >> q;
      hide_unless((bit & 1) != 0, q, k);
    });
  }

  TRUEATTN_DEVICE void hide_masked() {
    if constexpr (Settings::kMask) hide_by_bits();
    if constexpr (Settings::kMaskFunction) hide_by_function();
  }

  TRUEATTN_DEVICE void hide_by_function() {
    const Entry b = place.entry();
    repeat<F::kQuerySlots>([&](int q) {
      const HeadAndQuery at = place.locate(row(q));
      repeat<F::kKeySlots>([&](int k) {
        const int key = place.first_key + F::key(k);
        hide_unless(Settings::mask(point_near<typename F::Real>(p, b, at.head, at.query, key)) != 0,
                    q, k);
      });
    });
  }

  TRUEATTN_DEVICE void hide_by_bits() {
    // Otherwise the first slot's words serve for all.
    constexpr bool kByQuery = Settings::kMaskByQuery || !Place::kOneHead;
    static_assert(F::kKeys % 32 == 0 || F::kKeys == 16,
                  "a fragment's keys must not straddle words");
    constexpr int kWords = (F::kKeys + 31) / 32;
    const int first_bit = (F::kKeys == 16 ? place.first_key & 31 : 0) + F::lane_key();
    u32 bits[kWords];
    repeat<F::kQuerySlots>([&](int q) {
      if (kByQuery || q == 0) {
        repeat<kWords>([&](int w) { bits[w] = place.mask_word(row(q), w) >> first_bit; });
      }
      repeat<F::kKeySlots>([&](int k) {
        hide_unless((bits[F::key_step(k) / 32] >> F::key_step(k) % 32 & 1) != 0, q, k);
      });
    });
  }
};

// Gives the hidden pairs this value: -inf among logits, or 0 among weights.
template <class Settings, class F, class Place>
TRUEATTN_DEVICE void hide(F& scores, typename F::Real hidden, TileClass tile, const Problem& p,
                          const Place& place) {
  HidingFragment<Settings, F, Place> fragment{scores, hidden, p, place};
  hide_invisible<Settings::kSegments, Settings::kMaskKinds>(tile, fragment);
}

// Calls body(q, k, kept) for every pair. The two functions give a slot's DropoutWords.
template <class F, class QueryWords, class KeyWords, class Body>
TRUEATTN_DEVICE void draw_dropout(u32 keep_threshold, QueryWords query_words, KeyWords key_words,
                                  Body body) {
  // A thread has few rows and many columns: only the rows' words stay in registers.
  constexpr bool kRowsAreQueries = F::kQuerySlots <= F::kKeySlots;
  constexpr int kHeld = kRowsAreQueries ? F::kQuerySlots : F::kKeySlots;
  DropoutWords held[kHeld];
  repeat<kHeld>([&](int i) { held[i] = kRowsAreQueries ? query_words(i) : key_words(i); });
  repeat<F::kQuerySlots + F::kKeySlots - kHeld>([&](int j) {
    const DropoutWords passing = kRowsAreQueries ? key_words(j) : query_words(j);
    repeat<kHeld>([&](int i) {
      const u32 draw = dropout_draw(held[i][0], held[i][1], passing[0], passing[1]);
      body(kRowsAreQueries ? i : j, kRowsAreQueries ? j : i, draw >= keep_threshold);
    });
  });
}

}  // namespace trueattn::cuda
