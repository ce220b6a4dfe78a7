"""Which tiles are hidden, partial or full, as tables for a kernel's scalar memory."""

import functools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from trueattn._arrays import Array
from trueattn.jax._backends.tiled.backend import Problem
from trueattn.jax._backends.tiled.operands import PAIR, TOKENS, ByAxis, flat_index, stack_of
from trueattn.jax._backends.tiled.terms import SEGMENT_WORDS

HIDDEN, PARTIAL, FULL = 0, 1, 2

# A quarter of the scalar memory of every TPU since v4.
_MAX_WORDS = 2**16
# A class takes two bits, so a word holds 2^4.
_WORD_SHIFT = 4
_PER_WORD = 1 << _WORD_SHIFT


def tables_fit(steps: ByAxis, copies: int = 1) -> bool:
    """Given how many tiles each token axis has, and how many entries and heads differ."""
    rows, columns = (steps[axis] for axis in TOKENS)
    return bool(copies * (rows * columns / _PER_WORD + 2 * max(rows, columns)) <= _MAX_WORDS)


class TileClasses:
    """`inner` is the token axis that a kernel walks faster."""

    def __init__(self, problem: Problem, tile: ByAxis, steps: ByAxis, inner: str) -> None:
        self._steps, self._inner = steps, inner
        self._outer = "T" if inner == "S" else "S"
        self.tables: list[Array] = []
        tests = _tests(problem, tile, steps)
        if not tests:
            return
        some, every = (
            functools.reduce(operator.and_, column) for column in zip(*tests, strict=True)
        )
        leading = np.broadcast_shapes(some.shape[:-2], every.shape[:-2])
        shape = (*leading, *[steps[axis] for axis in TOKENS])
        some, every = jnp.broadcast_to(some, shape), jnp.broadcast_to(every, shape)
        # Entries that must share a table get classes that hold for them all, and the same bits.
        for axis in reversed(range(len(leading))):
            if not tables_fit(steps, math.prod(some.shape[:-2])):
                some, every = some.any(axis, keepdims=True), every.all(axis, keepdims=True)
        self._leading = stack_of(some.shape, bool, PAIR).leading
        classes = jnp.where(some, jnp.where(every, FULL, PARTIAL), HIDDEN).astype(jnp.int32)
        self.tables = [_packed(classes), *_extent(some, TOKENS.index(inner) - 2)]

    def class_at(self, at: ByAxis, tables: Any) -> Array:
        index = jnp.int32(flat_index((*self._leading, *TOKENS), at, self._steps))
        return tables[0][index >> _WORD_SHIFT] >> 2 * (index & _PER_WORD - 1) & 3

    def nearest_visible(self, at: ByAxis, tables: Any) -> ByAxis:
        """Hidden tiles at either end name their neighbour's blocks, and so fetch nothing."""
        if not tables:
            return at
        index = flat_index((*self._leading, self._outer), at, self._steps)
        return {**at, self._inner: jnp.clip(at[self._inner], tables[1][index], tables[2][index])}


def _tests(problem: Problem, tile: ByAxis, steps: ByAxis) -> list[tuple[Array, Array]]:
    """For each cause of hiding: in which tiles it may leave some pair visible, and in which all."""
    terms, rank, tests = problem.arrays, problem.arrays["q"].ndim, []

    def extremes(name: str) -> tuple[Array, Array]:
        return _reduced(terms[name], tile, lax.min), _reduced(terms[name], tile, lax.max)

    def along(axis: str, values: Any) -> Any:
        return values.reshape([*[1] * (rank - 2), *[-1 if x == axis else 1 for x in TOKENS]])

    begins = {
        axis: along(axis, np.arange(steps[axis], dtype=np.int32)) * tile[axis] for axis in TOKENS
    }
    for axis in TOKENS:
        if problem.sizes[axis] % tile[axis]:
            inside = begins[axis] + tile[axis] <= problem.sizes[axis]
            tests.append((np.ones_like(inside), inside))
    begin, end = begins["S"], begins["S"] + tile["S"]
    if "key_begin" in terms:
        low, high = extremes("key_begin")
        tests.append((low < end, high <= begin))
    if "key_end" in terms:
        low, high = extremes("key_end")
        tests.append((high > begin, low >= end))
    for of_queries, of_keys in SEGMENT_WORDS:
        if of_queries in terms:
            (q_low, q_high), (k_low, k_high) = extremes(of_queries), extremes(of_keys)
            tests.append(
                ((q_low <= k_high) & (k_low <= q_high), (q_low == k_high) & (k_low == q_high))
            )
    if "mask" in terms:
        low, high = extremes("mask")
        tests.append((high != 0, low != 0))
    return tests


def _reduced(term: Array, tile: ByAxis, operation: Any) -> Array:
    """The least or greatest value in each tile."""
    sizes = zip(TOKENS, term.shape[-2:], strict=True)
    window = (*[1] * (term.ndim - 2), *[1 if size == 1 else tile[axis] for axis, size in sizes])
    padding = [(0, -size % width) for size, width in zip(term.shape, window, strict=True)]
    limits = np.iinfo(term.dtype)
    identity = np.array(limits.max if operation is lax.min else limits.min, term.dtype)
    return lax.reduce_window(term, identity, operation, window, window, padding)


def _packed(classes: Array) -> Array:
    words = jnp.pad(classes.ravel(), (0, -classes.size % _PER_WORD)).reshape(-1, _PER_WORD)
    return (words << 2 * jnp.arange(_PER_WORD, dtype=jnp.int32)).sum(1, dtype=jnp.int32)


def _extent(some: Array, axis: int) -> list[Array]:
    """The first and the last visible tile along an axis; 0 and 0 where there is none."""
    indices = lax.broadcasted_iota(jnp.int32, some.shape, some.ndim + axis)
    last = jnp.where(some, indices, 0).max(axis, keepdims=True)
    return [jnp.where(some, indices, last).min(axis).ravel(), last.ravel()]
