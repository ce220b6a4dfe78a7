// Turns a row of dot products into logits, and draws its dropout mask. Both passes use this, so
// they round every logit alike.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#undef TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#endif

#include "cpu/attention/key_tile.h"
#include "cpu/matmul/formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

#include "formulas/attention/score.inl"

template <class Real>
struct VectorMath {
  using V = Vec<Real>;
  static HWY_INLINE V tanh(V x) { return vector_tanh(x); }
  static HWY_INLINE V abs(V x) { return hn::Abs(x); }
  static HWY_INLINE V fma(V a, V b, V c) { return hn::MulAdd(a, b, c); }
};

// One 32-bit word for each lane of Real.
template <class Real>
using WordTag = hn::Rebind<uint32_t, Tag<Real>>;

template <class Real, class Mask>
HWY_INLINE hn::Mask<Tag<Real>> to_real_mask(Mask of_words) {
  if constexpr (sizeof(Real) == 4) {
    return hn::RebindMask(Tag<Real>(), of_words);
  } else {
    return hn::RebindMask(Tag<Real>(),
                          hn::PromoteMaskTo(Tag<uint64_t>(), WordTag<Real>(), of_words));
  }
}

template <class Real, class Ints>
HWY_INLINE Vec<Real> to_real(Ints x) {
  if constexpr (sizeof(Real) == 4) {
    return hn::ConvertTo(Tag<Real>(), x);
  } else {
    return hn::PromoteTo(Tag<Real>(), x);
  }
}

template <class Real>
class TileLogits {
  using V = Vec<Real>;
  using Formula = Logit<VectorMath<Real>, V>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  TileLogits(const Unit& unit, const KeyTile& tile, const Columns& columns)
      : p_(unit.problem),
        unit_(unit),
        tile_(tile),
        columns_(columns),
        first_key_(tile.first() + columns.begin),
        bias_(unit.by_head(p_.bias)),
        mask_(unit.by_head(p_.mask)),
        slopes_(unit.by_head(p_.alibi_slopes)),
        formula_{splat(static_cast<Real>(p_.softcap > 0 ? p_.scale / p_.softcap : p_.scale)),
                 splat(static_cast<Real>(p_.softcap))} {}

  // Queues what `compute` will read.
  void queue_reads(std::span<const Row> rows, PrefetchQueue& queue) const {
    if (!stays_in_cache(p_, p_.bias)) queue.add(bias_, rows, first_key_, columns_.keys);
    if (columns_.check_mask && !stays_in_cache(p_, p_.mask))
      queue.add(mask_, rows, first_key_, columns_.keys);
  }

  // Works in place, and gives hidden pairs -inf. Returns the lanes'
  // maxima. Under a softcap, `cap_slopes` gets each logit's derivative unless it is null.
  HWY_INLINE V compute(const Row& row, Real* x, Real* cap_slopes) {
    V row_max;
    if (p_.bias.present) {
      const Real* bias = bias_of(row);
      row_max = p_.softcap > 0 ? scale<true, true>(x, bias, cap_slopes)
                               : scale<false, true>(x, bias, cap_slopes);
    } else {
      row_max = p_.softcap > 0 ? scale<true, false>(x, nullptr, cap_slopes)
                               : scale<false, false>(x, nullptr, cap_slopes);
    }
    const bool cut = row.keys.begin > first_key_ || row.keys.end < first_key_ + columns_.width();
    if (p_.alibi_slopes.present) row_max = add_alibi(row, x);
    if (columns_.check_mask) row_max = apply_mask(row, x);
    if (columns_.check_segments) row_max = apply_segments(row, x);
    if (cut) row_max = apply_range(row, x);
    return row_max;
  }

 private:
  // Replaces each vector by step(vector, column).
  template <class Step>
  HWY_INLINE V transform(Real* x, const Step& step) const {
    V even = splat(-kInfinity<Real>);
    V odd = even;
    const int width = columns_.width();
    for (int j = 0; j < width; j += 2 * kWidth) {
      const V first = step(load_as<Real>(x + j), j);
      const V second = step(load_as<Real>(x + j + kWidth), j + kWidth);
      store_as<Real>(first, x + j);
      store_as<Real>(second, x + j + kWidth);
      even = hn::Max(even, first);
      odd = hn::Max(odd, second);
    }
    return hn::Max(even, odd);
  }

  template <class Visible>
  HWY_INLINE V hide_unless(Real* x, const Visible& visible) const {
    return transform(x, [&](V logit, int j) HWY_ATTR {
      return hn::IfThenElse(visible(j), logit, splat(-kInfinity<Real>));
    });
  }

  bool can_read_in_place(const Line& line) const {
    return line.stride == 1 && columns_.keys == columns_.width();
  }

  HWY_INLINE const Real* bias_of(const Row& row) {
    const Line line = bias_[row].from(first_key_);
    if (size_of(line.type) == sizeof(Real) && can_read_in_place(line))
      return reinterpret_cast<const Real*>(line.data);
    if (line.stride == 0) {
      std::fill_n(bias_row_.begin(), columns_.keys, line.get<Real>());
    } else {
      load_row(line.data, line.type, line.stride, columns_.keys, bias_row_.data());
    }
    std::fill(bias_row_.begin() + columns_.keys, bias_row_.begin() + columns_.width(), 0);
    return bias_row_.data();
  }

  template <bool kCapped, bool kBiased>
  HWY_INLINE V scale(Real* x, const Real* bias, Real* cap_slopes) const {
    const Formula formula = formula_;
    return transform(x, [&](V dot, int j) HWY_ATTR {
      if constexpr (kCapped) {
        const V squashed = formula.squashed(dot);
        if (cap_slopes != nullptr)
          store_as<Real>(Formula::cap_slope(squashed, splat<Real>(1)), cap_slopes + j);
        return kBiased ? formula.capped(squashed) + load_as<Real>(bias + j)
                       : formula.capped(squashed);
      } else {
        return kBiased ? formula.plain_plus(dot, load_as<Real>(bias + j)) : formula.plain(dot);
      }
    });
  }

  V add_alibi(const Row& row, Real* x) const {
    const V minus_slope = splat(-slopes_[row].template get<Real>());
    const SplitPosition position(unit_.ranges.position(row.query));
    const hn::Rebind<int32_t, Tag<Real>> ints;
    const auto near = hn::Set(ints, position.near - first_key_) - hn::Iota(ints, 0);
    const V far = splat(static_cast<Real>(position.far));
    return transform(x, [&](V logit, int j) HWY_ATTR {
      return Formula::with_alibi(logit, minus_slope, to_real<Real>(near - hn::Set(ints, j)) + far);
    });
  }

  V apply_mask(const Row& row, Real* x) {
    const Line line = mask_[row].from(first_key_);
    const u8* flags = reinterpret_cast<const u8*>(line.data);
    if (!can_read_in_place(line)) {
      for (int j = 0; j < columns_.keys; ++j) mask_row_[j] = flags[j * line.stride];
      std::fill(mask_row_.begin() + columns_.keys, mask_row_.begin() + columns_.width(), 0);
      flags = mask_row_.data();
    }
    const WordTag<Real> words;
    return hide_unless(x, [&](int j) HWY_ATTR {
      const auto wide = hn::PromoteTo(words, hn::LoadU(hn::Rebind<u8, Tag<Real>>(), flags + j));
      return to_real_mask<Real>(wide != hn::Zero(words));
    });
  }

  V apply_segments(const Row& row, Real* x) const {
    const WordTag<Real> words;
    const i64 id = p_.q_segment_ids.integer(unit_.batch, row.query);
    const auto low = hn::Set(words, static_cast<u32>(id));
    const auto high = hn::Set(words, static_cast<u32>(id >> 32));
    const u32* low_ids = &tile_.low_ids()[columns_.begin];
    const u32* high_ids = &tile_.high_ids()[columns_.begin];
    return hide_unless(x, [&](int j) HWY_ATTR {
      return to_real_mask<Real>(
          hn::And(hn::LoadU(words, low_ids + j) == low, hn::LoadU(words, high_ids + j) == high));
    });
  }

  V apply_range(const Row& row, Real* x) const {
    const WordTag<Real> words;
    // Keys before the range wrap around to large numbers.
    const auto past_begin =
        hn::Iota(words, 0) + hn::Set(words, static_cast<u32>(first_key_ - row.keys.begin));
    const auto length = hn::Set(words, row.keys.end - row.keys.begin);
    return hide_unless(x, [&](int j) HWY_ATTR {
      return to_real_mask<Real>(past_begin + hn::Set(words, j) < length);
    });
  }

  const Problem& p_;
  const Unit& unit_;
  const KeyTile& tile_;
  Columns columns_;
  int first_key_;
  Lines bias_, mask_, slopes_;
  Formula formula_;
  std::array<Real, kMaxTileKeys> bias_row_;
  std::array<u8, kMaxTileKeys> mask_row_;
};

// The dropout words of a tile's keys, split into planes that load as vectors. Heads of a group have
// their own words, so a few heads' planes are kept.
class TileDropout {
 public:
  template <class Real>
  struct RowMask {
    hn::Vec<WordTag<Real>> a, b, threshold;
    const u32* c;
    const u32* d;

    HWY_INLINE hn::Mask<Tag<Real>> dropped(int column) const {
      const WordTag<Real> words;
      return to_real_mask<Real>(dropout_draw(a, b, hn::LoadU(words, c + column),
                                             hn::LoadU(words, d + column)) < threshold);
    }
  };

  TileDropout(const Unit& unit, const KeyTile& tile)
      : unit_(unit), tile_(tile), q_words_(unit.by_head(unit.problem.q_dropout_words)) {
    held_heads_.fill(-1);
  }

  template <class Real>
  HWY_INLINE RowMask<Real> row_mask(const Row& row, const Columns& columns) {
    const int slot = row.head % kHeldHeads;
    if (held_heads_[slot] != row.head) load_planes(row.head, slot);
    const WordTag<Real> words;
    const Line line = q_words_[row];
    return {hn::Set(words, word(line, 0)), hn::Set(words, word(line, 1)),
            hn::Set(words, unit_.problem.keep_threshold), &planes_[slot][0][columns.begin],
            &planes_[slot][1][columns.begin]};
  }

 private:
  static constexpr int kHeldHeads = 16;

  static u32 word(const Line& line, int index) {
    return reinterpret_cast<const u32*>(line.data)[index * line.stride];
  }

  HWY_NOINLINE void load_planes(int head, int slot) {
    const Lines kv_words = unit_.by_head(unit_.problem.kv_dropout_words);
    for (int j = 0; j < round_up(tile_.count(), kGrain); ++j) {
      const Line line = kv_words.at(head, tile_.first() + lesser(j, tile_.count() - 1));
      planes_[slot][0][j] = word(line, 0);
      planes_[slot][1][j] = word(line, 1);
    }
    held_heads_[slot] = head;
  }

  const Unit& unit_;
  const KeyTile& tile_;
  Lines q_words_;
  std::array<int, kHeldHeads> held_heads_;
  std::array<std::array<KeyTile::Words, 2>, kHeldHeads> planes_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
