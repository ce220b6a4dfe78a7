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
#include "cpu/attention/packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

#include "formulas/attention/score.inl"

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

template <class RealType>
struct VectorMath {
  using Real = RealType;
  using V = Vec<Real>;

  static HWY_INLINE V splat(Real x) { return hn::Set(Tag<Real>(), x); }
  static HWY_INLINE V tanh(V x) { return vector_tanh(x); }
  static HWY_INLINE V abs(V x) { return hn::Abs(x); }
  static HWY_INLINE V fma(V a, V b, V c) { return hn::MulAdd(a, b, c); }

  static HWY_INLINE V distance(int position, int key) {
    const hn::Rebind<int32_t, Tag<Real>> ints;
    return to_real<Real>(hn::Set(ints, position - key) - hn::Iota(ints, 0));
  }

  template <class Function>
  static HWY_INLINE V for_keys(int key, const Function& function) {
    std::array<Real, kLanes<Real>> lanes;
    for (int lane = 0; lane < kLanes<Real>; ++lane) lanes[lane] = function(key + lane);
    return load_as<Real>(lanes.data());
  }
};

template <class Real>
class TileLogits {
  using V = Vec<Real>;
  using Policy = ScorePolicy<VectorMath<Real>>;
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
        inner_scale_(static_cast<Real>(inner_scale(p_))),
        softcap_(static_cast<Real>(p_.softcap)),
        cuts_((columns.check_segments ? TileClass::kCutBySegments : 0) |
              (columns.check_mask ? TileClass::kCutByMask : 0)) {}

  // Queues what `compute` will read.
  void queue_reads(std::span<const Row> rows, PrefetchQueue& queue) const {
    if (!stays_in_cache(p_, p_.bias)) queue.add(bias_, rows, first_key_, columns_.keys);
    if (columns_.check_mask && !stays_in_cache(p_, p_.mask))
      queue.add(mask_, rows, first_key_, columns_.keys);
  }

  // Works in place, and gives -inf to hidden pairs and past the last key. Returns the lanes'
  // maxima. If the terms have a slope, `slopes` gets it unless it is null.
  HWY_INLINE V compute(const Row& row, Real* x, Real* slopes) {
    constexpr int kCap = ScoreTerms::kSoftcap, kBias = ScoreTerms::bit(Input::bias);
    const Real* bias = p_.bias.present ? bias_of(row) : nullptr;
    // The usual sets of terms get a loop with no branches.
    const int terms = unit_.terms.bits;
    HidingRow scores{*this, row, x,
                     terms == 0                ? to_logits({0}, row, x, bias, slopes)
                     : terms == kBias          ? to_logits({kBias}, row, x, bias, slopes)
                     : terms == kCap           ? to_logits({kCap}, row, x, bias, slopes)
                     : terms == (kCap | kBias) ? to_logits({kCap | kBias}, row, x, bias, slopes)
                                               : to_any_logits(row, x, bias, slopes)};
    const bool cut = row.keys.begin > first_key_ || row.keys.end < first_key_ + columns_.width();
    hide_invisible<true, true>({cuts_ | (cut ? TileClass::kCutByRanges : 0)}, scores);
    return scores.row_max;
  }

 private:
  // A row for `hide_invisible`.
  struct HidingRow {
    TileLogits& tile;
    const Row& row;
    Real* x;
    V row_max;

    HWY_INLINE void hide_outside_ranges() { row_max = tile.apply_range(row, x); }
    HWY_INLINE void hide_other_segments() { row_max = tile.apply_segments(row, x); }
    HWY_INLINE void hide_masked() { row_max = tile.apply_mask(row, x); }
  };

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

  HWY_INLINE V to_logits(ScoreTerms terms, const Row& row, Real* x, const Real* bias,
                         Real* slopes) const {
    const Policy policy(p_, terms, inner_scale_, softcap_);
    typename Policy::Query query{};
    if (terms.need_place()) {
      const int head = unit_.first_head() + row.head;
      query = policy.query({unit_.batch, head, row.query, unit_.ranges.position(row.query)},
                           policy.head(unit_.batch, head));
    }
    const int first_key = first_key_;
    return transform(
        x, [&](V dot, int j) HWY_ATTR __attribute__((always_inline)) {
          const V added = terms.has(Input::bias) ? load_as<Real>(bias + j) : dot;
          const auto logit = policy.logit(dot, added, query, first_key + j);
          if (terms.have_slope() && slopes != nullptr) store_as<Real>(logit.slope, slopes + j);
          return logit.value;
        });
  }

  HWY_NOINLINE V to_any_logits(const Row& row, Real* x, const Real* bias, Real* slopes) const {
    return to_logits(unit_.terms, row, x, bias, slopes);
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

  // Only the vectors at the row's ends change.
  HWY_INLINE V apply_range(const Row& row, Real* x) const {
    const WordTag<Real> words;
    const int width = columns_.width();
    const int begin = row.keys.begin - first_key_;
    // Keys before the range wrap around to large numbers.
    const auto past_begin = hn::Iota(words, 0) - hn::Set(words, static_cast<u32>(begin));
    const auto length = hn::Set(words, row.keys.end - row.keys.begin);
    const auto hide = [&](int j) HWY_ATTR {
      const auto visible = to_real_mask<Real>(past_begin + hn::Set(words, j) < length);
      store_as<Real>(hn::IfThenElse(visible, load_as<Real>(x + j), splat(-kInfinity<Real>)), x + j);
    };
    for (int j = 0; j < lesser(begin, width); j += kWidth) hide(j);
    for (int j = greater(row.keys.end - first_key_, 0) & -kWidth; j < width; j += kWidth) hide(j);
    return transform(x, [](V logit, int /*j*/) HWY_ATTR { return logit; });
  }

  const Problem& p_;
  const Unit& unit_;
  const KeyTile& tile_;
  Columns columns_;
  int first_key_;
  Lines bias_, mask_;
  Real inner_scale_, softcap_;
  u32 cuts_;  // The bits of TileClass that hold for all rows.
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
