"""The weights that multiply v, for both Python front ends.

They are gradients of attention, given the right cotangents. So they come from the kernels' own
logits and mask, whatever the options, and have their derivatives.
"""

from collections.abc import Callable
from typing import Any, Protocol

from trueattn._arguments import HAS_Q_OFFSET
from trueattn._arrays import Array, ArrayOps, Arrays, narrow
from trueattn._distributed.layout import FARTHEST, Chunk, has_tokens
from trueattn._operands import INPUTS, Op, Scalars, axes_of, axis_from_end, replaced


class PullBack(Protocol):
    def __call__(
        self,
        inputs: Arrays,
        scalars: Scalars,
        name: str,
        cotangents: Callable[[Array], tuple[Array, Array | None]],
        first_query: int,
    ) -> Array:
        """That input's gradient, given d_out and d_lse as a function of the output."""


# A pair costs more with each query of its chunk, and each chunk is a call.
_FEWEST_QUERIES, _MOST_QUERIES, _USUAL_CHUNKS = 64, 1024, 16


def weights(
    ops: ArrayOps, inputs: Arrays, scalars: Scalars, sum_queries: bool, pull_back: PullBack
) -> Array:
    """`inputs` are valid, with any v."""
    inputs = dict(inputs)
    if "page_table" in inputs:
        inputs["k"] = _gathered(ops, inputs["k"], inputs.pop("page_table"), inputs["q"])
    inputs |= {name: ops.widen(inputs[name]) for name in ("q", "k", "bias") if name in inputs}
    if sum_queries:
        every_query = ops.arange(inputs["q"].shape[-3], inputs["q"])[:, None] >= 0
        sums = _summed(ops, _with_own_keys(ops, inputs), scalars, every_query, 0, pull_back)
        return sums[..., 0, :]
    # A score function's slope would get into the bias's gradient.
    has_slope = Op.RETURN_SCORE in scalars.expressions[::4] and inputs["q"].shape[-3] > 0
    return (_by_chunks if has_slope else _by_bias)(ops, inputs, scalars, pull_back)


def _zeros_by_head(ops: ArrayOps, q: Array) -> Array:
    """(B, H, 1). Made from q, they are split over devices as it is."""
    return ops.xp.zeros_like(q[..., :0, :, :1].sum(-3))


def _by_bias(ops: ArrayOps, inputs: Arrays, scalars: Scalars, pull_back: PullBack) -> Array:
    """With values and d_out of 1, and the output as d_lse, the weights are the bias's gradient."""
    xp, q, k = ops.xp, inputs["q"], inputs["k"]
    shape = (*q.shape[:-3], q.shape[-2], q.shape[-3], k.shape[-3])
    bias = inputs["bias"] if "bias" in inputs else _zeros_by_head(ops, q)[..., None]
    inputs = inputs | {"v": xp.ones_like(k[..., :1]), "bias": xp.broadcast_to(bias, shape)}
    return pull_back(
        inputs, scalars, "bias", lambda out: (xp.ones_like(out), out[..., 0].swapaxes(-1, -2)), 0
    )


def _summed(
    ops: ArrayOps, inputs: Arrays, scalars: Scalars, picks: Array, first: int, pull_back: PullBack
) -> Array:
    """(B, H, N, S): v's gradient sums the weights of the queries in each column of `picks`."""
    xp, q = ops.xp, inputs["q"]
    shape = (*q.shape[:-3], inputs["k"].shape[-3], q.shape[-2], picks.shape[1])
    inputs = inputs | {"v": xp.broadcast_to(_zeros_by_head(ops, q)[..., None, :, :], shape)}
    d_out = ops.cast(picks, q.dtype)[:, None]
    d_v = pull_back(inputs, scalars, "v", lambda out: (xp.zeros_like(out) + d_out, None), first)
    return d_v.swapaxes(-3, -2).swapaxes(-2, -1)


def _by_chunks(ops: ArrayOps, inputs: Arrays, scalars: Scalars, pull_back: PullBack) -> Array:
    inputs, q_len = _with_own_keys(ops, inputs), inputs["q"].shape[-3]
    size = min(max(-(-q_len // _USUAL_CHUNKS), _FEWEST_QUERIES), _MOST_QUERIES)
    parts = []
    for first in range(0, q_len, size):
        chunk = Chunk(first, 0, min(size, q_len - first))
        own = {name: _rows(name, array, chunk) for name, array in inputs.items()}
        index = ops.arange(chunk.size, inputs["q"])
        own, moved = _from_query(ops, own, scalars, first)
        parts.append(_summed(ops, own, moved, index[:, None] == index, first, pull_back))
    return ops.xp.concatenate(parts, -2)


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
    """Heads that share keys would share v's gradient too."""
    q, k = inputs["q"], inputs["k"]
    if (group := q.shape[-2] // k.shape[-2]) == 1:
        return inputs
    k = ops.xp.broadcast_to(k[..., None, :], (*k.shape[:-1], group, k.shape[-1]))
    return inputs | {"k": k.reshape(*k.shape[:-3], *q.shape[-2:])}


def _gathered(ops: ArrayOps, pools: Array, table: Array, q: Array) -> Array:
    """A page out of range is NaN, which is harmless in the padding."""
    *batch, count, size, heads, dim = pools.shape
    indices: list[Any] = [
        ops.arange(n, q).reshape(n, *[1] * (len(batch) - axis)) for axis, n in enumerate(batch)
    ]
    pages = pools[(*indices, ops.xp.clip(table, 0, count - 1))]
    pages = ops.xp.where(((table >= 0) & (table < count))[..., None, None, None], pages, ops.xp.nan)
    return pages.reshape(*pages.shape[:-4], table.shape[-1] * size, heads, dim)
