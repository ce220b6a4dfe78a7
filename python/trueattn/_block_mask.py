"""A mask function with the classes of its tiles, which attention itself finds.

Each tile of keys becomes a batch entry. With scores of 0, a row's LSE is then the log of how many
keys it sees there.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trueattn._arguments import read_integer
from trueattn._expressions import arguments_read
from trueattn._operands import Op

HIDDEN, PARTIAL, FULL = 0, 1, 2
TILE = (128, 128)
_ROWS_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class BlockMask:
    """A mask function that asks `mask_mod` only in partial tiles and outside `shape`."""

    mask_mod: Callable[[Any, Any, Any, Any], Any]
    kinds: Any  # By batch entry, head, tile of queries and tile of keys.
    shape: tuple[int | None, int | None, int, int]  # None where one table serves all.
    tile: tuple[int, int] = TILE

    def __call__(self, b: Any, h: Any, i: Any, j: Any) -> Any:
        batch, heads, q_len, kv_len = self.shape
        known = (i >= 0) & (i < q_len) & (j < kv_len)
        if batch is not None:
            known = known & (b < batch)
        if heads is not None:
            known = known & (h < heads)
        entry, head = 0 if batch is None else b, 0 if heads is None else h
        kind = self.kinds[entry, head, i // self.tile[0], j // self.tile[1]]
        return (known & (kind == FULL)) | ((~known | (kind != HIDDEN)) & self.mask_mod(b, h, i, j))


def read_shape(
    words: Sequence[int], batch: Any, heads: Any, q_len: Any, kv_len: Any
) -> tuple[int | None, int | None, int, int]:
    """`words` is the traced mask function. An axis that it does not read becomes None."""
    read = arguments_read(words)
    sizes: list[int | None] = []
    for name, size, argument in (("batch", batch, Op.BATCH), ("heads", heads, Op.HEAD)):
        if size is None and argument in read:
            raise ValueError(f"{name} is None; expected a number, since mask_mod depends on it")
        size = None if size is None else _read_size(name, size)
        sizes.append(size if argument in read else None)
    return sizes[0], sizes[1], _read_size("q_len", q_len), _read_size("kv_len", kv_len)


def _read_size(name: str, value: Any) -> int:
    size = read_integer(name, value)
    if size < 0:
        raise ValueError(f"{name} is {size}; expected 0 or more")
    return size


def classify(
    xp: Any,
    attention: Callable[..., Any],
    mask_mod: Any,
    shape: tuple[int | None, int | None, int, int],
    tile: tuple[int, int],
    **placement: Any,
) -> Any:
    """`xp` is the framework's module of array functions, which take `placement`."""
    batch, heads = (1 if size is None else size for size in shape[:2])
    q_len, kv_len = shape[2:]
    rows, columns = -(-q_len // tile[0]), -(-kv_len // tile[1])
    if batch * heads * rows * columns == 0:
        return xp.zeros((batch, heads, rows, columns), dtype=xp.int32, **placement)
    keys = xp.clip(kv_len - xp.arange(columns, **placement) * tile[1], 0, tile[1])
    zero = xp.zeros((), dtype=xp.float32, **placement)
    k = xp.broadcast_to(zero, (batch, columns, tile[1], heads, 1))

    def in_tile(entry: Any, h: Any, i: Any, j: Any) -> Any:
        return mask_mod(entry // columns, h, i, entry % columns * tile[1] + j)

    def kinds_from(first: int, count: int) -> Any:
        q = xp.broadcast_to(zero, (batch, columns, count * tile[0], heads, 1))
        _, lse = attention(
            q, k, k, mask_mod=in_tile, q_offset=first * tile[0], q_lengths=q_len - first * tile[0],
            kv_lengths=keys, return_lse=True,
        )  # fmt: skip
        is_padding = xp.arange(count * tile[0], **placement) >= q_len - first * tile[0]
        # A NaN, from an index out of range, is neither.
        sees_all = (xp.exp(lse) > keys[:, None, None] - 0.5) | is_padding
        by_tile = (batch, columns, heads, count, tile[0])
        is_full = sees_all.reshape(by_tile).all(-1)
        is_hidden = (lse == -math.inf).reshape(by_tile).all(-1)
        kinds = xp.where(is_hidden, HIDDEN, xp.where(is_full, FULL, PARTIAL))
        return xp.einsum("bchr->bhrc", kinds)

    step = max(_ROWS_AT_ONCE // (batch * heads * columns * tile[0]), 1)
    parts = [kinds_from(first, min(step, rows - first)) for first in range(0, rows, step)]
    return xp.asarray(xp.concatenate(parts, 2), dtype=xp.int32)
