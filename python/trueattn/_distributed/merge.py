"""Merges the attentions of one set of queries over disjoint sets of keys."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from trueattn._arrays import Array, ArrayOps

_FLOAT_TYPES = ("bfloat16", "float16", "float32", "float64")


class Partial(NamedTuple):
    """The LSE is kept in two terms: beside a maximum of -1e9, their sum would lose the second."""

    out: Array  # (B, T, H, E)
    row_max: Array  # (B, H, T); -inf for a row with no logit.
    log_sum: Array


def merge(ops: ArrayOps, parts: Sequence[Partial]) -> Partial:
    """Differentiable, with gradient 0 in rows that see nothing."""
    xp = ops.xp
    row_max = ops.detach(functools.reduce(xp.maximum, [part.row_max for part in parts]))
    base = xp.where(row_max == -math.inf, 0, row_max)
    weights = [xp.exp(part.row_max - base + part.log_sum) for part in parts]
    total = sum(weights)
    # A total of 0 marks an empty row. A maximum of -inf does not: a row of NaN scores has it too.
    total = xp.where(total == 0, 1, total)
    out = sum(
        part.out * xp.swapaxes(weight / total, -1, -2)[..., None]
        for part, weight in zip(parts, weights, strict=True)
    )
    return Partial(out, row_max, xp.log(total))


def merge_attention(
    ops: ArrayOps, outs: Sequence[Array], lses: Sequence[Array]
) -> tuple[Array, Array]:
    """The public function, given lists of arrays."""
    _check_parts(outs, lses)
    wide = ops.widen(outs[0]).dtype
    parts = [
        Partial(ops.cast(out, wide), ops.cast(lse, wide), 0)
        for out, lse in zip(outs, lses, strict=True)
    ]
    merged = merge(ops, parts)
    return ops.cast(merged.out, outs[0].dtype), merged.row_max + merged.log_sum


def _check_parts(outs: Sequence[Array], lses: Sequence[Array]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(
            f"outs has {len(outs)} items and lses {len(lses)}; expected the same number, at least 1"
        )
    shape, dtype = tuple(outs[0].shape), outs[0].dtype
    if len(shape) < 3:
        raise ValueError(f"outs[0] has shape {shape}; expected (B, T, H, E)")
    for name, arrays, expected in (
        ("outs", outs, shape),
        ("lses", lses, (*shape[:-3], shape[-2], shape[-3])),
    ):
        for index, array in enumerate(arrays):
            item = f"{name}[{index}]"
            if tuple(array.shape) != expected:
                raise ValueError(f"{item} has shape {tuple(array.shape)}; expected {expected}")
            if str(array.dtype).removeprefix("torch.") not in _FLOAT_TYPES:
                raise TypeError(f"{item} has type {array.dtype}; expected a float type")
            if name == "outs" and array.dtype != dtype:
                raise TypeError(f"{item} has type {array.dtype}; expected that of outs[0], {dtype}")
