// Draws the dropout mask of a tile's rows.

// Highway includes this once for each instruction set.
#if defined(TRUEATTN_CPU_ATTENTION_DROPOUT_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef TRUEATTN_CPU_ATTENTION_DROPOUT_INL_H_
#undef TRUEATTN_CPU_ATTENTION_DROPOUT_INL_H_
#else
#define TRUEATTN_CPU_ATTENTION_DROPOUT_INL_H_
#endif

#include "cpu/attention/logits-inl.h"

HWY_BEFORE_NAMESPACE();
namespace trueattn::cpu::HWY_NAMESPACE {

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
