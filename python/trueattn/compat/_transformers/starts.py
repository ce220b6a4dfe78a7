"""Padding and packing as the starts of `packed_attention`, with one pack for each row.

The kernels count tiles from a sequence's first key. Given as starts, a sequence has the bits that
it has alone; hidden by a mask or by segment ids, its neighbours move its tiles.
"""

from typing import Any

import torch
from torch import Tensor

from trueattn.compat._transformers.invariance import refusal
from trueattn.torch._assertions import check, is_free_to_read

# Every back end's chunk of keys divides this, so a shift by it moves no tile.
CHUNK = 1024

MORE_THAN_A_RULE = "its mask is more than causality, a window, padding and packing"

_BY_ROW = ("mask", "q_offset", "q_positions", "q_segment_ids", "kv_segment_ids")
_HOLE = (
    "attention_mask has padding between real tokens, which cannot be row-invariant; expected "
    "padding only at the ends. To generate, pad on the left"
)


def are_in_order(ids: Tensor) -> Tensor:
    """transformers numbers its sequences in order, but a model may bring other ids."""
    return (ids.diff(prepend=torch.zeros_like(ids[:, :1])) >= 0).all()


def _runs(ids: Tensor, at_most: int) -> Tensor:
    """(B, N + 1) starts of the runs of equal ids. A row with fewer ends in empty ones."""
    run = (ids.diff(prepend=ids[:, :1]) != 0).cumsum(1)
    count = int(run.max()) + 1 if is_free_to_read(run) else at_most
    wanted = torch.arange(count + 1, device=ids.device).repeat(ids.shape[0], 1)
    return torch.searchsorted(run, wanted)


def _at(values: Tensor, indices: Tensor) -> Tensor:
    """An empty sequence may start past the last token, and its value does not matter."""
    return values.expand(indices.shape[0], -1).gather(1, indices.clamp(0, values.shape[1] - 1))


def _sequences(q_ids: Tensor, kv_ids: Tensor, at_most: int) -> tuple[Tensor, Tensor, Tensor]:
    """The starts of queries and keys, and the keys' ends. Ids rise, but for unused keys' < 0."""
    q_starts = _runs(q_ids, at_most)
    ids = _at(q_ids, q_starts).long()
    kv_ids = kv_ids.long().where(kv_ids >= 0, torch.iinfo(torch.int64).max).contiguous()
    ends = torch.searchsorted(kv_ids, ids, right=True)
    kv_starts = torch.searchsorted(kv_ids, ids).where(q_starts < q_ids.shape[1], ends)
    return q_starts, kv_starts, ends[:, :-1]


def _real_span(visible: Tensor) -> tuple[Tensor, Tensor]:
    """The first real key of each row and the end of the real ones, both (B, 1)."""
    if visible.shape[1:3] != (1, 1):
        raise refusal(MORE_THAN_A_RULE)
    is_real = visible[:, 0, 0]
    first = (is_real.cumsum(1) == 0).sum(1, keepdim=True)
    end = first + is_real.sum(1, keepdim=True)
    check(~(is_real & (torch.arange(is_real.shape[1], device=end.device) >= end)).any(), _HOLE)
    return first, end


def as_packs(
    options: dict[str, Any], q: Tensor, kv_len: int, at_most: int | None = None
) -> dict[str, Any]:
    """Options of `attention` as those of `packed_attention`. `at_most` bounds a row's sequences."""
    batch, q_len = q.shape[:2]
    visible, offset, positions, q_ids, kv_ids = (options.get(name) for name in _BY_ROW)
    if q_ids is None or kv_ids is None:
        edges = torch.arange(2, device=q.device).expand(batch, 2)
        q_starts, kv_starts, ends = edges * q_len, edges * kv_len, edges[:, 1:] * kv_len
    else:
        q_ids, kv_ids = q_ids.expand(batch, -1), kv_ids.expand(batch, -1)
        q_starts, kv_starts, ends = _sequences(q_ids, kv_ids, at_most or q_len)
    if visible is not None:
        first, end = _real_span(visible)
        kv_starts, ends = kv_starts.clamp(first, end), ends.clamp(first, end)
    if positions is None:
        first_queries = q_starts[:, :-1] + (0 if offset is None else offset)
    else:
        first_queries = _at(positions, q_starts[:, :-1])
    return {name: value for name, value in options.items() if name not in _BY_ROW} | {
        "q_starts": q_starts,
        "kv_starts": kv_starts,
        "kv_lengths": ends - kv_starts[:, :-1],
        "q_offset": first_queries - kv_starts[:, :-1],
    }


def check_positions(packs: dict[str, Any], position_ids: Any, q_len: int) -> None:
    """Refuses positions that the sequence would not have if it were alone."""
    if not isinstance(position_ids, Tensor) or position_ids.shape[1:] != (q_len,):
        return
    q_starts, kv_starts, offsets = packs["q_starts"], packs["kv_starts"][:, :-1], packs["q_offset"]
    origin = q_starts[:, :-1] - offsets  # The query of the first key, which may be an earlier one.
    first = origin.maximum(q_starts[:, :-1])
    last = (origin + packs["kv_lengths"]).minimum(q_starts[:, 1:]) - 1
    begin, end = (_at(position_ids.to(origin.device), index) for index in (first, last))
    # A model that is given no positions counts them along the row.
    check(
        ~((first <= last) & (first == origin) & (kv_starts > 0) & (begin == kv_starts)).any(),
        "position_ids count the padding or the tokens before a sequence, which cannot be "
        "row-invariant; pass position_ids that begin anew with each sequence",
    )
    check(
        ~((first <= last) & (end - begin < last - first)).any(),
        "position_ids begin anew, but the model has not separated the sequences; pass "
        "use_cache=False and no attention_mask, or cu_seq_lens_q and cu_seq_lens_k",
    )


def restore_dropped_keys(
    packs: dict[str, Any], k: Tensor, v: Tensor, dropped: Tensor
) -> tuple[dict[str, Any], Tensor, Tensor]:
    """Zeros, which the window hides, stand in for the keys that a sliding cache has let go."""
    if packs["q_starts"].shape[1] != 2:
        raise refusal("a sliding cache has dropped keys of a packed row")
    dropped = dropped[:, None] * (packs["kv_lengths"] > 0)
    check(((dropped == 0) | (packs["kv_starts"][:, :1] == 0)).all(), _HOLE)
    check(
        ((dropped == 0) | (packs["q_offset"] >= packs["window"][0])).all(),
        "The cache has dropped keys within the model's window, which cannot be row-invariant",
    )
    shift = dropped % CHUNK
    width = int(shift.max()) if is_free_to_read(shift) else CHUNK
    if width == 0:
        return packs, k, v
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, width, 0)) for x in (k, v))
    moved = {name: packs[name] + shift for name in ("kv_lengths", "q_offset")}
    moved["kv_starts"] = packs["kv_starts"] + width - torch.nn.functional.pad(shift, (0, 1))
    return packs | moved, k, v
