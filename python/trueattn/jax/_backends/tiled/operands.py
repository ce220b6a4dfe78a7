"""Arrays as stacks of matrices, from which tiles are cut.

The work is indexed by axes: "B0", "B1" and so on for the batch, "G" for the key heads, "R" for the
heads of one group, "T" for the queries and "S" for the keys.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp

from trueattn._arrays import Array

# The axes of a term of the scores, each of size 1 if the term does not depend on it.
PAIR = "HTS"
# The axes of a function's tables, which lie in one row.
ROW = "11R"
TOKENS = ("T", "S")

# An integer for each axis, which may be traced or symbolic.
ByAxis: TypeAlias = Mapping[str, Any]


class Stack(NamedTuple):
    """How an array lies in three axes. It has only those axes of the work that it depends on."""

    shape: tuple[Any, Any, Any]
    dtype: Any
    # The axes that count the matrices, the slowest first.
    leading: tuple[str, ...]
    # The axes of a matrix. None is an axis that tiles hold whole.
    matrix: tuple[str | None, str | None]

    @property
    def axes(self) -> tuple[str, ...]:
        return (*self.leading, *[axis for axis in self.matrix if axis])

    def block_shape(self, tile: ByAxis) -> tuple[Any, Any]:
        rows, columns = (
            tile[x] if x else n for x, n in zip(self.matrix, self.shape[1:], strict=True)
        )
        return rows, columns

    def locate(self, at: ByAxis, sizes: ByAxis) -> tuple[Any, ...]:
        return flat_index(self.leading, at, sizes), *[at[x] if x else 0 for x in self.matrix]


def flat_index(axes: Sequence[str], at: ByAxis, sizes: ByAxis) -> Any:
    index = 0
    for axis in axes:
        index = index * sizes[axis] + at[axis]
    return index


def sizes_of(q: Array, k: Array) -> dict[str, Any]:
    *batch, q_len, heads, _ = q.shape
    kv_len, kv_heads = k.shape[-3:-1]
    sizes = {f"B{axis}": size for axis, size in enumerate(batch)}
    return sizes | {"G": kv_heads, "R": heads // kv_heads, "T": q_len, "S": kv_len}


def stack_of(shape: Sequence[Any], dtype: Any, letters: str) -> Stack:
    """`letters` names the axes after the batch: `PAIR`, or a token, a head and a feature axis."""
    *batch, first, second, third = shape
    leading = [f"B{axis}" for axis, size in enumerate(batch) if size != 1]
    heads = first if letters == PAIR else second
    if heads != 1:
        leading += ["G"] if "G" in letters else ["G", "R"]
    matrix: tuple[str | None, str | None]
    if letters == ROW:
        matrix, rows, columns = (None, None), 1, third
    elif letters != PAIR:
        matrix, rows, columns = (letters[0], None), first, third
    elif third == 1:
        # A column would be padded to 128 lanes on a TPU, so every vector is a row.
        matrix, rows, columns = (None, None if second == 1 else "T"), 1, second
    else:
        matrix, rows, columns = (None if second == 1 else "T", "S"), second, third
    return Stack(
        (math.prod(batch) * heads, rows, columns), jnp.dtype(dtype), tuple(leading), matrix
    )


def stacked(array: Array, letters: str) -> Array:
    shape = stack_of(array.shape, array.dtype, letters).shape
    return (array if letters == PAIR else jnp.swapaxes(array, -3, -2)).reshape(shape)


def unstacked(array: Array, shape: Sequence[Any], letters: str) -> Array:
    if letters == PAIR:
        return array.reshape(shape)
    *batch, tokens, heads, features = shape
    return jnp.swapaxes(array.reshape(*batch, heads, tokens, features), -3, -2)
