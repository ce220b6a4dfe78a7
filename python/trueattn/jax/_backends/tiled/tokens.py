"""Which sequence each packed token belongs to, and the gathers that follow from that."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from trueattn._arrays import Array


def take(array: Array, indices: Array, axis: int) -> Array:
    """Gathers along `axis`, the first after the batch axes. `indices` is (B, count), in range."""
    indices = indices.reshape(*indices.shape, *[1] * (array.ndim - axis - 1))
    if array.shape[axis] == 0:
        shape = (*array.shape[:axis], 1, *array.shape[axis + 1 :])
        return jnp.zeros(jnp.broadcast_shapes(shape, indices.shape), array.dtype)
    return jnp.take_along_axis(array, indices, axis, mode="clip")


def where(condition: Array, array: Array, other: Any) -> Array:
    """`condition` has the array's leading axes."""
    shape = (*condition.shape, *[1] * (array.ndim - condition.ndim))
    return jnp.where(condition.reshape(shape), array, jnp.asarray(other, array.dtype))


class Tokens(NamedTuple):
    """Both are (B, tokens). A token before the first sequence has a negative index in it."""

    sequence: Array
    index: Array

    @staticmethod
    def of(starts: Array, count: int) -> "Tokens":
        tokens = jnp.arange(count, dtype=jnp.int64)
        search = functools.partial(jnp.searchsorted, v=tokens, side="right")
        later_starts = starts[..., 1:-1].astype(jnp.int64)
        sequence = jnp.vectorize(search, signature="(n)->(t)")(later_starts)
        return Tokens(sequence, tokens - take(starts, sequence, starts.ndim - 1))

    def spread(self, of_sequences: Array) -> Array:
        """(B, N or 1, ...) as (B, tokens, ...)."""
        return take(of_sequences, self.sequence, self.sequence.ndim - 1)

    def pick(self, padded: Array) -> Array:
        """(B, N or 1, length or 1, ...) as (B, tokens, ...)."""
        axis = self.sequence.ndim - 1
        count, length = padded.shape[axis : axis + 2]
        places = self.sequence.clip(max=count - 1) * length + self.index.clip(0, length - 1)
        flat = padded.reshape(*padded.shape[:axis], count * length, *padded.shape[axis + 2 :])
        return take(flat, places, axis)

    def are_below(self, lengths: Array) -> Array:
        return (self.index >= 0) & (self.index < self.spread(lengths))
