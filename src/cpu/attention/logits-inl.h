// Turns rows of dot products into logits. All passes use this, so they round every logit alike.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#undef TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_LOGITS_INL_H_
#endif

#include <optional>
#include <utility>

#include "cpu/attention/key_tile.h"
#include "cpu/attention/packing-inl.h"
#include "cpu/attention/tile_mask.h"
#include "cpu/functions/functions.h"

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

  // As operations::chain.
  static HWY_INLINE V chain(V x, V y) { return hn::IfThenZeroElse(x == splat(0), x * y); }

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
using VectorPolicy = ScorePolicy<VectorMath<Real>>;

template <class Real>
HWY_INLINE VectorPolicy<Real> policy_of(const Unit& unit, ScoreTerms terms) {
  return {unit.problem, terms, static_cast<Real>(inner_scale(unit.problem)),
          static_cast<Real>(unit.problem.softcap)};
}

template <class Policy>
HWY_INLINE typename Policy::Query query_of(const Policy& policy, const Unit& unit, const Row& row) {
  const int head = unit.first_head() + row.head;
  return policy.query({unit.batch, head, row.query, unit.ranges.position(row.query)},
                      policy.head(unit.batch, head));
}

template <class Real>
class TileLogits {
  using V = Vec<Real>;
  using M = Matrix<Real>;
  using Policy = VectorPolicy<Real>;
  static constexpr int kWidth = kLanes<Real>;

 public:
  TileLogits(const Unit& unit, const KeyTile& tile, const Columns& columns)
      : p_(unit.problem),
        unit_(unit),
        tile_(tile),
        columns_(columns),
        first_key_(tile.first() + columns.begin),
        bias_(unit.by_head(p_.bias).from(first_key_)),
        mask_(unit.by_head(p_.mask).from(first_key_)),
        inner_scale_(static_cast<Real>(inner_scale(p_))),
        cuts_((columns.check_segments ? TileClass::kCutBySegments : 0) |
              (columns.check_mask ? TileClass::kCutByMask : 0)) {
    if (p_.has_score_function)
      function_.emplace(p_.compiled->score_machine(p_, unit.batch, unit.worker));
  }

  // Works in place, and gives -inf to hidden pairs and past the last key. `maxima` gets each row's
  // maximum in each lane. If the terms have a slope, `slopes` gets it unless it is null.
  HWY_INLINE void compute(std::span<const Row> rows, M x, M slopes, V* maxima) {
    function_ ? apply_function(rows, x, slopes, maxima) : apply_terms(rows, x, slopes, maxima);
  }

  // It holds the derivatives of the last row.
  const Machine& function() const { return *function_; }

 private:
  HWY_NOINLINE void apply_terms(std::span<const Row> rows, M x, M slopes, V* maxima) {
    constexpr int kCap = ScoreTerms::kSoftcap, kBias = ScoreTerms::bit(Input::bias);
    // The usual sets of terms get loops with no branches.
    switch (unit_.terms.bits) {
      case 0:
        return to_logits({0}, rows, x, slopes, maxima);
      case kBias:
        return to_logits({kBias}, rows, x, slopes, maxima);
      case kCap:
        return to_logits({kCap}, rows, x, slopes, maxima);
      case kCap | kBias:
        return to_logits({kCap | kBias}, rows, x, slopes, maxima);
      default:
        return to_logits(unit_.terms, rows, x, slopes, maxima);
    }
  }

  HWY_NOINLINE void apply_function(std::span<const Row> rows, M all, M slopes, V* maxima) {
    const functions::Score& plan = p_.compiled->plan().score;
    const int score_node = p_.compiled->score_node();
    const int width = columns_.width();
    const bool scales_here = plan.is_added && unit_.terms.are_none();
    if (!scales_here) apply_terms(rows, all, slopes, maxima);
    const V factor = splat<Real>(scales_here ? inner_scale_ : 1);
    const V hidden = splat(-kInfinity<Real>);
    for (int i = 0; i < std::ssize(rows); ++i) {
      Real* const x = all[i];
      if (score_node >= 0 && plan.slope < 0 && plan.shares.empty()) {
        function_->point(score_node, x);
      } else if (score_node >= 0) {  // It may itself be a derivative, which outlasts `x`.
        std::copy_n(x, width, static_cast<Real*>(function_->register_of(score_node)));
      }
      function_->run(unit_.first_head() + rows[i].head, rows[i].query, first_key_, width);
      const Lanes result = (*function_)[plan.result];
      const auto finish = [&](const auto& logit, bool hides) HWY_ATTR
          __attribute__((always_inline)) {
        return finish_row(
            x, hides, [&](int j) HWY_ATTR __attribute__((always_inline)) {
              return logit(load_as<Real>(x + j), load_as<Real>(result.at<Real>(j)));
            });
      };
      const auto added = [&](V dot, V addend) HWY_ATTR { return dot * factor + addend; };
      // A bias of -inf hides its pair, whatever the function makes of it.
      const auto general = [&](V score, V value) HWY_ATTR {
        return hn::IfThenElse(score == hidden, hidden, plan.is_added ? score + value : value);
      };
      const bool hides = find_visible(rows[i]);
      maxima[i] = scales_here ? (hides ? finish(added, true) : finish(added, false))
                              : (hides ? finish(general, true) : finish(general, false));
    }
  }

  // Stores logit(column), or -inf if it `hides` the column. Returns the maximum in each lane.
  template <class Logit>
  HWY_INLINE V finish_row(Real* x, bool hides, const Logit& logit) const {
    const int width = columns_.width();
    const u32* const visible = visible_.data();
    const auto finish = [&](int j) HWY_ATTR __attribute__((always_inline)) {
      V value = logit(j);
      if (hides) {
        const WordTag<Real> words;
        const auto hidden = to_real_mask<Real>(hn::LoadU(words, visible + j) == hn::Zero(words));
        value = hn::IfThenElse(hidden, splat(-kInfinity<Real>), value);
      }
      store_as<Real>(value, x + j);
      return value;
    };
    V most = splat(-kInfinity<Real>);
    for (int j = 0; j < width; j += 2 * kWidth) {
      const V first = finish(j);
      most = hn::Max(most, hn::Max(first, finish(j + kWidth)));
    }
    return most;
  }

  // What decides which of the columns a row sees.
  struct Sight {
    int begin, end;
    i64 id;
    const char* mask;
    const u8* holes;  // Of the mask function.

    bool operator==(const Sight&) const = default;
  };

  // For `hide_invisible`. It narrows the words in `visible_`, which are not 0 for visible columns.
  struct Hiding {
    TileLogits& tile;
    const Row& row;
    const Sight& sight;
    bool is_first = true;

    template <class Words>
    HWY_INLINE void keep(const Words& words_at) {
      const WordTag<Real> words;
      u32* const visible = tile.visible_.data();
      const int width = tile.columns_.width();
      const bool overwrites = std::exchange(is_first, false);
      for (int j = 0; j < width; j += kWidth) {
        const auto own = words_at(j);
        hn::StoreU(overwrites ? own : hn::Min(own, hn::LoadU(words, visible + j)), words,
                   visible + j);
      }
    }

    HWY_INLINE void hide_outside_ranges() {
      const WordTag<Real> words;
      // Keys before the range wrap around to large numbers.
      const auto past_begin = hn::Iota(words, 0) - hn::Set(words, sight.begin);
      const auto length = hn::Set(words, sight.end - sight.begin);
      keep([&](int j) HWY_ATTR {
        return hn::VecFromMask(words, past_begin + hn::Set(words, j) < length);
      });
    }

    HWY_INLINE void hide_other_segments() {
      const WordTag<Real> words;
      const auto low = hn::Set(words, static_cast<u32>(sight.id));
      const auto high = hn::Set(words, static_cast<u32>(sight.id >> 32));
      const u32* low_ids = &tile.tile_.low_ids()[tile.columns_.begin];
      const u32* high_ids = &tile.tile_.high_ids()[tile.columns_.begin];
      keep([&](int j) HWY_ATTR {
        return hn::VecFromMask(words, hn::And(hn::LoadU(words, low_ids + j) == low,
                                              hn::LoadU(words, high_ids + j) == high));
      });
    }

    HWY_INLINE void hide_masked() {
      if (tile.columns_.check_mask) keep_flagged(tile.flags_of(row));
      if (sight.holes != nullptr) keep_flagged(sight.holes + tile.columns_.begin);
    }

    HWY_INLINE void keep_flagged(const u8* flags) {
      keep([&](int j) HWY_ATTR {
        return hn::PromoteTo(WordTag<Real>(), hn::LoadU(hn::Rebind<u8, Tag<Real>>(), flags + j));
      });
    }
  };

  // Whether any column may be hidden. `visible_` then says which, and mostly did for the row
  // before.
  HWY_INLINE bool find_visible(const Row& row) {
    const int width = columns_.width();
    const int begin = clamped(row.keys.begin - first_key_, 0, width);
    const int end = clamped(row.keys.end - first_key_, begin, width);
    const u8* const holes = p_.masked_rows != nullptr ? holes_in(unit_, row) : nullptr;
    const u32 cuts = cuts_ | (end - begin < width ? TileClass::kCutByRanges : 0) |
                     (holes != nullptr ? TileClass::kCutByMask : 0);
    if (cuts == 0) return false;
    const Sight sight{
        begin, end, columns_.check_segments ? p_.q_segment_ids.integer(unit_.batch, row.query) : 0,
        columns_.check_mask ? mask_[row].data : nullptr, holes};
    if (sight != sight_) {
      sight_ = sight;
      narrow(row, cuts);
    }
    return true;
  }

  HWY_NOINLINE void narrow(const Row& row, u32 cuts) {
    Hiding hiding{*this, row, sight_};
    hide_invisible<true, true>({cuts}, hiding);
  }

  bool can_read_in_place(const Line& line) const {
    return line.stride == 1 && columns_.end <= tile_.count();
  }

  HWY_INLINE const Real* bias_of(const Row& row) {
    const Line line = bias_[row];
    if (size_of(line.type) == sizeof(Real) && can_read_in_place(line))
      return reinterpret_cast<const Real*>(line.data);
    if (line.data != held_bias_) load_bias(line);
    return bias_row_.data();
  }

  HWY_NOINLINE void load_bias(const Line& line) {
    if (held_bias_ == nullptr)
      std::fill(bias_row_.begin() + columns_.keys, bias_row_.begin() + columns_.width(), 0);
    held_bias_ = line.data;
    if (line.stride == 0) {
      std::fill_n(bias_row_.begin(), columns_.keys, line.get<Real>());
    } else {
      load_row(line.data, line.type, line.stride, columns_.keys, bias_row_.data());
    }
  }

  const u8* flags_of(const Row& row) {
    const Line line = mask_[row];
    const u8* flags = reinterpret_cast<const u8*>(line.data);
    if (can_read_in_place(line)) return flags;
    for (int j = 0; j < columns_.keys; ++j) mask_row_[j] = flags[j * line.stride];
    std::fill(mask_row_.begin() + columns_.keys, mask_row_.begin() + columns_.width(), 0);
    return mask_row_.data();
  }

  HWY_INLINE void to_logits(ScoreTerms terms, std::span<const Row> rows, M all_dots, M all_slopes,
                            V* maxima) {
    const Policy policy = policy_of<Real>(unit_, terms);
    const int first_key = first_key_;
    const bool is_last = !function_;
    for (int i = 0; i < std::ssize(rows); ++i) {
      const Row& row = rows[i];
      typename Policy::Query query{};
      if (terms.need_place()) query = query_of(policy, unit_, row);
      const Real* const bias = terms.has(Input::bias) ? bias_of(row) : nullptr;
      Real* const x = all_dots[i];
      Real* const slopes = all_slopes[i];
      const auto convert = [&](int j) HWY_ATTR __attribute__((always_inline)) {
        const V dot = load_as<Real>(x + j);
        const V added = terms.has(Input::bias) ? load_as<Real>(bias + j) : dot;
        const auto logit = policy.logit(dot, added, query, first_key + j);
        if (terms.have_slope() && slopes != nullptr) store_as<Real>(logit.slope, slopes + j);
        return logit.value;
      };
      maxima[i] = is_last && find_visible(row) ? finish_row(x, true, convert)
                                               : finish_row(x, false, convert);
    }
  }

  const PreparedProblem& p_;
  const Unit& unit_;
  const KeyTile& tile_;
  Columns columns_;
  int first_key_;
  Lines bias_, mask_;  // From the first column on.
  Real inner_scale_;
  u32 cuts_;  // The bits of TileClass that hold for all rows.
  Sight sight_{-1, -1, 0, nullptr, nullptr};
  std::optional<Machine> function_;
  const char* held_bias_ = nullptr;
  KeyTile::Words visible_;
  std::array<Real, kMaxTileKeys> bias_row_;
  std::array<u8, kMaxTileKeys> mask_row_;
};

}  // namespace trueattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
