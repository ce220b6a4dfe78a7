"""The weights that multiply v, for both Python front ends.

They are v's gradient, given a cotangent that picks one query in each column, or all in one. So they
come from the kernels' own logits and mask, whatever the options, and have their derivatives.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from trueattn._arguments import HAS_Q_OFFSET
from trueattn._arrays import Array, ArrayOps, Arrays, narrow
from trueattn._distributed.layout import FARTHEST, Chunk, has_tokens
from trueattn._operands import INPUTS, Scalars, axes_of, axis_from_end, replaced

# Of (the inputs, the scalars, the output's cotangent, the index of the first of these queries).
ValueGradient: TypeAlias = Callable[[Arrays, Scalars, Array, int], Array]

# A pair costs more with each query of its chunk, and each chunk is a call.
_FEWEST_QUERIES, _MOST_QUERIES, _USUAL_CHUNKS = 64, 1024, 16


def weights(
    ops: ArrayOps,
    inputs: Arrays,
    scalars: Scalars,
    sum_queries: bool,
    value_gradient: ValueGradient,
) -> Array:
    """`inputs` are valid, with any v."""
    xp, inputs = ops.xp, _with_own_keys(ops, inputs)
    q, k = inputs["q"], inputs["k"]
    *batch, q_len, heads, _ = q.shape

    def columns(arrays: Arrays, scalars: Scalars, picks: Array, first: int) -> Array:
        """(B, H, columns, S), given the queries' `picks`: (queries, columns)."""
        picks, (rows, count) = ops.cast(picks, q.dtype), picks.shape
        # Made from q, so that it is split over devices as q is.
        zeros = xp.zeros_like(q[..., :0, :, :1].sum(-3))[..., None, :, :]
        v = xp.broadcast_to(zeros, (*batch, k.shape[-3], heads, count))
        d_out = xp.broadcast_to(picks[:, None], (*batch, rows, heads, count))
        return xp.moveaxis(value_gradient(arrays | {"v": v}, scalars, d_out, first), -3, -1)

    if sum_queries or q_len == 0:
        sums = columns(inputs, scalars, ops.arange(q_len, q)[:, None] >= 0, 0)
        return sums[..., 0, :] if sum_queries else sums[..., :0, :]
    size = min(max(-(-q_len // _USUAL_CHUNKS), _FEWEST_QUERIES), _MOST_QUERIES)
    parts = []
    for first in range(0, q_len, size):
        chunk = Chunk(first, 0, min(size, q_len - first))
        own = {name: _rows(name, array, chunk) for name, array in inputs.items()}
        index = ops.arange(chunk.size, q)
        parts.append(
            columns(*_from_query(ops, own, scalars, first), index[:, None] == index, first)
        )
    return xp.concatenate(parts, -2)


def _rows(name: str, array: Array, chunk: Chunk) -> Array:
    if name not in INPUTS or "T" not in axes_of(name) or not has_tokens(name, "T", array.shape):
        return array
    return narrow(array, axis_from_end(name, "T"), chunk.first, chunk.size)


def _from_query(
    ops: ArrayOps, inputs: Arrays, scalars: Scalars, first: int
) -> tuple[Arrays, Scalars]:
    """The call whose query 0 is this one. Integers keep their type: JAX may lack a wider one."""
    inputs = dict(inputs)
    if "q_lengths" in inputs:
        inputs["q_lengths"] = ops.xp.clip(inputs["q_lengths"], first, None) - first
    if (offsets := inputs.get("q_offsets")) is not None:
        inputs["q_offsets"] = (
            ops.xp.clip(offsets, None, ops.xp.iinfo(offsets.dtype).max - first) + first
        )
    elif "q_positions" not in inputs:
        offset = min(scalars.q_offset + first, FARTHEST)
        scalars = replaced(scalars, flags=scalars.flags | HAS_Q_OFFSET, q_offset=offset)
    return inputs, scalars


def _with_own_keys(ops: ArrayOps, inputs: Arrays) -> Arrays:
    """In the type of the sums, with keys for each head and outside any pages."""
    inputs = dict(inputs)
    q, k = ops.widen(inputs["q"]), inputs["k"]
    if "page_table" in inputs:
        k = _gathered(ops, k, inputs.pop("page_table"), q)
    if (group := q.shape[-2] // k.shape[-2]) > 1:
        k = ops.xp.broadcast_to(k[..., None, :], (*k.shape[:-1], group, k.shape[-1]))
        k = k.reshape(*k.shape[:-3], *q.shape[-2:])
    if "bias" in inputs:
        inputs["bias"] = ops.widen(inputs["bias"])
    return inputs | {"q": q, "k": ops.widen(k)}


def _gathered(ops: ArrayOps, pools: Array, table: Array, q: Array) -> Array:
    """A page out of range is NaN, which is harmless in the padding."""
    *batch, count, size, heads, dim = pools.shape
    indices: list[Any] = [
        ops.arange(n, q).reshape(n, *[1] * (len(batch) - axis)) for axis, n in enumerate(batch)
    ]
    pages = pools[(*indices, ops.xp.clip(table, 0, count - 1))]
    pages = ops.xp.where(((table >= 0) & (table < count))[..., None, None, None], pages, ops.xp.nan)
    return pages.reshape(*pages.shape[:-4], table.shape[-1] * size, heads, dim)
