// From a fragment of dot products to its logits: soft cap, bias, ALiBi, hiding and dropout.
//
// All of it works in either orientation. What differs by query or key comes from a function of the
// slot, so a kernel may keep it wherever it likes. `first_key` is the fragment's first.
#pragma once

#include "cuda/kernels/attention/mask_bits.cuh"
#include "cuda/kernels/attention/query_info.cuh"
#include "cuda/kernels/attention/tile_classes.cuh"

namespace trueattn::cuda {

#include "formulas/attention/score.inl"

template <class Real>
struct DeviceMath {
  TRUEATTN_DEVICE static Real tanh(Real x) { return ptx::tanh(x); }
  TRUEATTN_DEVICE static Real abs(Real x) { return ptx::abs(x); }
  TRUEATTN_DEVICE static Real fma(Real a, Real b, Real c) { return ptx::fma(a, b, c); }
};

template <class Real>
using DeviceLogit = Logit<DeviceMath<Real>, Real>;

// Scales, caps and adds bias(q, k). With a soft cap, `keep_slope(q, k, slope)` gets its derivative.
// A forward pass leaves this out if Settings::kRawScores.
template <class Settings, class F, class Bias, class KeepSlope>
TRUEATTN_DEVICE void to_logits(F& scores, const Scales<typename F::Real>& scales, Bias bias,
                               KeepSlope keep_slope) {
  using Real = typename F::Real;
  const DeviceLogit<Real> logit{scales.inner, scales.softcap};
  F::for_pairs([&](int q, int k) {
    Real& x = scores.pair(q, k);
    if constexpr (Settings::kSoftcap) {
      const Real squashed = logit.squashed(x);
      keep_slope(q, k, logit.cap_slope(squashed, 1));
      x = logit.capped(squashed);
      if constexpr (Settings::kBias) x += bias(q, k);
    } else if constexpr (Settings::kBias) {
      x = logit.plain_plus(x, bias(q, k));
    } else {
      x = logit.plain(x);
    }
  });
}

// slope(q) is the query's head's, and position(q) its position.
template <class F, class Slope, class Position>
TRUEATTN_DEVICE void add_alibi(F& logits, int first_key, Slope slope, Position position) {
  using Real = typename F::Real;
  repeat<F::kQuerySlots>([&](int q) {
    const Real minus_slope = -slope(q);
    const SplitPosition split(position(q));
    const int near = split.near - (first_key + F::lane_key());
    const auto far = static_cast<Real>(split.far);
    repeat<F::kKeySlots>([&](int k) {
      const Real distance = static_cast<Real>(near - F::key_step(k)) + far;
      logits.pair(q, k) = DeviceLogit<Real>::with_alibi(logits.pair(q, k), minus_slope, distance);
    });
  });
}

// Hiding selects and never adds, so that it overrides a NaN.
template <class F>
TRUEATTN_DEVICE void hide_unless(bool visible, F& logits, int q, int k) {
  logits.pair(q, k) = visible ? logits.pair(q, k) : -infinity<typename F::Real>();
}

template <class F, class Keys>
TRUEATTN_DEVICE void hide_outside_ranges(F& logits, int first_key, Keys keys) {
  const int origin = first_key + F::lane_key();
  repeat<F::kQuerySlots>([&](int q) {
    const KeyRange range = keys(q);
    const KeyRange steps{range.begin - origin, range.end - origin};
    repeat<F::kKeySlots>([&](int k) { hide_unless(steps.contains(F::key_step(k)), logits, q, k); });
  });
}

template <class F, class QuerySegment>
TRUEATTN_DEVICE void hide_other_segments(F& logits, const Problem& p, const BatchIndex& b,
                                         int first_key, QuerySegment query_segment) {
  const char* const ids = p.kv_segment_ids.address(b);
  const bool wide = p.kv_segment_ids.type == DType::kInt64;
  const i64 stride = p.kv_segment_ids.stride[0] * (wide ? 8 : 4);
  const auto key_segment = [&](int k) -> i64 {
    const char* id = ids + lesser(first_key + F::key(k), p.kv_len - 1) * stride;
    return wide ? ptx::load_read_only<i64>(id) : ptx::load_read_only<int>(id);
  };
  // The ids of a thread's many columns would spill if they were loaded together, so a loop reduces
  // them to a bit for each pair.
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
    hide_unless((bit & 1) != 0, logits, q, k);
  });
}

// mask_word(q, word) is as MaskBits::get. Unless ByQuery, the first slot's serves for all.
template <bool ByQuery, class F, class MaskWord>
TRUEATTN_DEVICE void hide_masked(F& logits, int first_key, MaskWord mask_word) {
  static_assert(F::kKeys % 32 == 0 || F::kKeys == 16, "a fragment's keys must not straddle words");
  constexpr int kWords = (F::kKeys + 31) / 32;
  const int first_bit = (F::kKeys == 16 ? first_key % 32 : 0) + F::lane_key();
  u32 bits[kWords];
  repeat<F::kQuerySlots>([&](int q) {
    if (ByQuery || q == 0) {
      repeat<kWords>([&](int w) { bits[w] = mask_word(q, first_key / 32 + w) >> first_bit; });
    }
    repeat<F::kKeySlots>([&](int k) {
      hide_unless((bits[F::key_step(k) / 32] >> F::key_step(k) % 32 & 1) != 0, logits, q, k);
    });
  });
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
