"""The cache of `flash_attn_with_kvcache`: where each entry's keys lie, and their use in place."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._arguments import read_integer
from trueattn.compat._pages import pages_exist
from trueattn.compat._tensors import beside, check_rows
from trueattn.torch import attention, packed_attention
from trueattn.torch._assertions import is_free_to_read
from trueattn.torch._runtime import is_known, is_on_tpu

# What must hold of the indices' values, by the message for when it does not.
Conditions = dict[str, Tensor]


class Cache(NamedTuple):
    """A cache that is not paged counts as one with a single page for each entry."""

    k: Tensor
    v: Tensor
    table: Tensor | None  # (B, P). None if entry b has page b.
    begin: Tensor | None  # (B): the first key, after the left padding.
    filled: Tensor  # (B): where the new keys go.
    end: Tensor  # (B): one past the last of them.

    def append(self, k: Tensor, v: Tensor, is_valid: Tensor) -> None:
        """Changes nothing unless `is_valid`, whose failed assertion may not have come yet."""
        size, may_be_invalid = self.k.shape[1], not is_free_to_read(is_valid)
        slots = self.filled[:, None] + torch.arange(k.shape[1], device=k.device)
        slots = slots * is_valid if may_be_invalid else slots
        if self.table is None:
            pages = torch.arange(k.shape[0], device=k.device)[:, None]
        else:
            pages, slots = self.table.gather(1, slots // size), slots % size
            pages = pages * is_valid if may_be_invalid else pages
        for cache, new in ((self.k, k), (self.v, v)):
            cache[pages, slots] = (
                torch.where(is_valid, new, cache[pages, slots]) if may_be_invalid else new
            )

    def attend(self, q: Tensor, keywords: dict[str, Any]) -> Any:
        k, v, table, begin, _, end = self
        if table is None:
            k, v = k[: q.shape[0]], v[: q.shape[0]]
        if begin is None:
            offsets = end - q.shape[1]
            return attention(
                q, k, v, page_table=table, kv_lengths=end, q_offset=offsets, **keywords
            )
        # Each entry is a pack of one sequence. Pages cannot have left padding.
        kv_starts = torch.stack([begin, end], -1)
        if table is not None and _rows_join(k) and _rows_join(v):
            kv_starts = (kv_starts + table * k.shape[1]) * (end > 0)[:, None]
            k, v = (x.flatten(0, 1)[None] for x in (k, v))
        elif table is not None:
            k, v = (x[table[:, 0].clamp(0, x.shape[0] - 1)] for x in (k, v))
        q_starts = torch.arange(2, device=q.device) * q.shape[1]
        slopes = keywords["alibi_slopes"]
        if slopes is not None and slopes.ndim == 2:
            keywords = keywords | {"alibi_slopes": slopes[:, None]}
        # Only with the flag does Hopper give a pack to the decoding kernel.
        keywords = keywords | {"row_invariant": q.is_cuda}
        return packed_attention(q, k, v, q_starts, kv_starts, **keywords)


def _rows_join(cache: Tensor) -> bool:
    """Whether a view has all entries' tokens on one axis. A TPU would copy it for each entry."""
    return not is_on_tpu(cache) and is_known(cache.stride(0) == cache.shape[1] * cache.stride(1))


def read_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    new_keys: int,
    seqlens: Any,
    rows: Any,
    leftpad: Any,
    table: Any,
) -> tuple[Cache, Conditions]:
    """From `cache_seqlens`, `cache_batch_idx`, `cache_leftpad` and `block_table`."""
    batch, room = q.shape[0], k.shape[1]
    dtype = torch.int32 if is_on_tpu(q) else torch.int64

    def read(name: str, indices: Any, columns: str | None = None) -> Tensor:
        check_rows(name, indices, batch, columns)
        return beside(q, name, indices).to(dtype)

    table_name = "cache_batch_idx" if table is None else "block_table"
    if table is not None:
        for name, other in (("cache_batch_idx", rows), ("cache_leftpad", leftpad)):
            if other is not None:
                raise ValueError(f"{name} is given with block_table; expected only one of them")
        table = read(table_name, table, "pages of a sequence")
        room = room * table.shape[1]
    elif rows is not None:
        table = read(table_name, rows)[:, None]
    elif k.shape[0] < batch:
        raise ValueError(f"k_cache has {k.shape[0]} entries; expected at least q's {batch}")
    if new_keys > room or (batch and new_keys and not k.shape[0]):
        raise ValueError(f"k has {new_keys} tokens, for which k_cache has no room")

    conditions: Conditions = {}
    if isinstance(seqlens, Tensor):
        filled = read("cache_seqlens", seqlens)
        fault = "cache_seqlens is negative, or with the new keys passes the end of the cache"
        conditions[fault] = ((filled >= 0) & (filled <= room - new_keys)).all()
    else:
        length = room if seqlens is None else seqlens
        length = read_integer("cache_seqlens", length, 0, room - new_keys + 1)
        filled = torch.full((batch,), length, dtype=dtype, device=q.device)
    end, begin = filled + new_keys, None
    if leftpad is not None:
        begin = read("cache_leftpad", leftpad)
        fault = "cache_leftpad is negative or beyond cache_seqlens"
        conditions[fault] = ((begin >= 0) & (begin <= filled)).all()
    if table is not None:
        fault = f"{table_name} holds an index outside the first axis of k_cache"
        conditions[fault] = pages_exist(table, k, end)
    return Cache(k, v, table, begin, filled, end), conditions
