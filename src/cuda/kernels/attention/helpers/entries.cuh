// The kernels around a packed or paged call: they check its indices, and write what the main
// kernels leave out.
#pragma once

#include "cuda/kernels/attention/helpers/parameters.h"
#include "cuda/kernels/ptx.cuh"

namespace trueattn::cuda {

// Takes an int of shared memory for each warp. All threads must call it, and only once.
TRUEATTN_DEVICE bool block_any(bool vote) {
  const int any = ptx::warp_any(vote) ? 1 : 0;
  if (ptx::lane_index() == 0) ptx::store_shared(ptx::shared_base() + ptx::warp_index() * 4, any);
  ptx::sync_block();
  return ptx::warp_any(
      ptx::load_shared<int>(ptx::shared_base() + ptx::lane_index() % kHelperWarps * 4) != 0);
}

// All lanes must call it.
TRUEATTN_DEVICE bool is_faulty(const Problem& p, const EntryContents& contents) {
  bool faulty = !contents.fits(p);
  const PageTable table(p, contents.whole);
  for (int index = ptx::lane_index(); index < contents.pages(p); index += kWarpSize)
    faulty |= !PageTable::exists(p, table.stored(p, index));
  return ptx::warp_any(faulty);
}

// A warp for each sequence. Every block checks all starts of its pack, so none waits for another.
template <class Settings>
TRUEATTN_DEVICE void check_entries(const CheckEntriesParameters& parameters) {
  const Problem& p = parameters.problem;
  BatchIndex b = p.batch.packs().index(ptx::block_index() / parameters.blocks_per_pack);
  bool in_order = true;
  for (i64 n = ptx::thread_index(); n <= p.batch.sequences(); n += kHelperThreads) {
    in_order &= start_is_in_order(p.q_starts, b, n, p.q_tokens);
    if (p.packs_keys()) in_order &= start_is_in_order(p.kv_starts, b, n, p.kv_tokens);
  }
  const bool bad_starts = block_any(!in_order);
  for (b.at[3] = ptx::block_index() % parameters.blocks_per_pack * kHelperWarps + ptx::warp_index();
       b.at[3] < p.batch.sequences(); b.at[3] += parameters.blocks_per_pack * kHelperWarps) {
    Sequence sequence{};
    bool faulty = true;
    if (!bad_starts) {
      const EntryContents contents(p, b);
      faulty = is_faulty(p, contents);
      sequence = contents.sequence(p, faulty);
    }
    if (ptx::lane_index() != 0) continue;
    ptx::store_global(parameters.sequences + p.batch.flat(b), sequence);
    ptx::store_global(parameters.faulty + p.batch.flat(b), faulty ? 1 : 0);
  }
}

TRUEATTN_DEVICE float not_a_number() { return bits_as<float>(0x7fc00000U); }

enum TokenState : int { kWritten, kPadding, kFaulty };

TRUEATTN_DEVICE TokenState state_in_pack(const FillTokensParameters& parameters, i64 pack,
                                         int token) {
  const Problem& p = parameters.problem;
  if (p.batch.sequences() == 0) return kPadding;
  const i64 first_entry = pack * p.batch.sequences();
  const auto tokens = [&](i64 n) {
    const Sequence& sequence = p.sequences[first_entry + n];
    return parameters.packing == Packing::kQueries ? sequence.queries : sequence.keys;
  };
  const i64 n =
      last_that_starts_by(token, p.batch.sequences(), [&](i64 at) { return tokens(at).first; });
  if (token < tokens(n).first) return kPadding;
  if (token < tokens(n).first + tokens(n).count) return kWritten;
  return parameters.faulty[first_entry + n] != 0 ? kFaulty : kPadding;
}

// A warp looks at 32 tokens, and fills those that are outside any sequence or in a faulty entry.
template <class Settings>
TRUEATTN_DEVICE void fill_tokens(const FillTokensParameters& parameters) {
  const Problem& p = parameters.problem;
  const i64 runs = ceil_div(parameters.tokens, kWarpSize);
  const i64 number = i64{ptx::block_index()} * kHelperWarps + ptx::warp_index();
  if (number >= parameters.batch.count() * runs) return;
  const BatchIndex b = parameters.batch.index(number / runs);
  const int first = static_cast<int>(number % runs) * kWarpSize;
  const int mine = p.packed ? state_in_pack(parameters, number / runs, first + ptx::lane_index())
                   : is_faulty(p, EntryContents(p, b)) ? kFaulty
                                                       : kWritten;
  if (ptx::warp_all(mine == kWritten)) return;
  for (int token = first; token < lesser(first + kWarpSize, parameters.tokens); ++token) {
    const int state = ptx::shuffle(mine, token - first);
    for (const TokenFill& fill : parameters.fills) {
      if (state == kWritten || !fill.result.present) continue;
      for (i64 n = ptx::lane_index(); n < i64{fill.size_x} * fill.size_y; n += kWarpSize) {
        const i64 y = n % fill.size_y;
        store_real(fill.result.data, fill.result.type,
                   fill.result.offset(b, token, n / fill.size_y, y),
                   state == kFaulty ? not_a_number() : fill.padding[y % 2]);
      }
    }
  }
}

// Fills a gradient that sequences may share with NaN, if any of them is faulty.
template <class Settings>
TRUEATTN_DEVICE void spoil_if_faulty(const SpoilParameters& parameters) {
  bool faulty = false;
  for (i64 entry = ptx::thread_index(); entry < parameters.entries; entry += kHelperThreads)
    faulty |= parameters.faulty[entry] != 0;
  if (!block_any(faulty)) return;
  const i64* const size = parameters.size;
  const i64 each = size[0] * size[1] * size[2];
  for (i64 n = i64{ptx::block_index()} * kHelperThreads + ptx::thread_index();
       n < parameters.batch.count() * each; n += i64{ptx::block_count()} * kHelperThreads) {
    const i64 at =
        parameters.result.offset(parameters.batch.index(n / each), n % each / size[2] / size[1],
                                 n / size[2] % size[1], n % size[2]);
    store_real(parameters.result.data, parameters.result.type, at, not_a_number());
  }
}

}  // namespace trueattn::cuda
