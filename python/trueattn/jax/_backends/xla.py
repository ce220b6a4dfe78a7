"""The back end of loops over tiles in plain XLA operations, for any platform and symbolic sizes.

It takes one head of one batch entry at a time. XLA picks its algorithms by shape, so only then are
an entry's bits the same in any batch.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from trueattn._arrays import Array, Arrays
from trueattn._operands import Scalars
from trueattn.jax._backends.tiled import softmax, tangents
from trueattn.jax._backends.tiled.backend import Problem, TiledBackend
from trueattn.jax._backends.tiled.operands import TOKENS, ByAxis, Stack
from trueattn.jax._backends.tiled.tile import Tile, unfused

State = TypeVar("State")

_TILE_SIZE = 512


class XlaBackend(TiledBackend):
    def tangent(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        return tangents.run(self, arrays, scalars, results)

    def forward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        walk = _Walk(problem)

        def attend(at: ByAxis, outputs: Arrays) -> Arrays:
            def fold(tile: Tile, _: ByAxis, state: softmax.Running) -> softmax.Running:
                return _if_visible(tile, lambda: softmax.fold(tile, state), state)

            start = softmax.start(walk.tile(at))
            # Queries that two tiles hold are computed by both, in full.
            state = walk.over_keys(at, fold, start, owned=("S",))
            return {
                name: walk.store(outputs[name], results[name], at, block)
                for name, block in softmax.finish(problem.settings, state).items()
            }

        empty = {name: jnp.zeros(stack.shape, stack.dtype) for name, stack in results.items()}
        return walk.over_queries(attend, empty)

    def backward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        walk, sum_type = _Walk(problem), problem.settings.sum_type

        def add(tile: Tile, at: ByAxis, sums: Arrays) -> Arrays:
            # The sums stay outside the branch, where XLA updates them in place.
            old = {name: walk.load(sums[name], stack, at) for name, stack in results.items()}

            def added() -> Arrays:
                return {x: old[x] + y for x, y in softmax.gradient_shares(tile, results).items()}

            new = _if_visible(tile, added, old)
            return {name: walk.store(sums[name], results[name], at, new[name]) for name in sums}

        zeros = {name: jnp.zeros(stack.shape, sum_type) for name, stack in results.items()}
        sums = walk.over_queries(lambda at, sums: walk.over_keys(at, add, sums, TOKENS), zeros)
        return {
            name: unfused(total * softmax.gradient_factor(problem.settings, name)).astype(
                results[name].dtype
            )
            for name, total in sums.items()
        }


def _if_visible(tile: Tile, compute: Callable[[], State], otherwise: State) -> State:
    assert tile.visible is not None
    return lax.cond(tile.visible.any(), compute, lambda: otherwise)  # type: ignore[no-any-return]


class _Walk:
    """The last tile of an axis ends with the axis, so it may overlap the one before it."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._stacks, self._arrays = problem, problem.stacks, problem.stacked()
        self._sizes = sizes = problem.sizes
        self._tile = {axis: jax.core.min_dim(sizes[axis], _TILE_SIZE) for axis in TOKENS}
        self._steps = {**sizes, **{axis: _count_tiles(sizes[axis]) for axis in TOKENS}}

    def over_queries(self, body: Callable[[ByAxis, State], State], state: State) -> State:
        steps = {axis: count for axis, count in self._steps.items() if axis != "S"}

        def step(index: Array, state: State) -> State:
            at: dict[str, Any] = {"S": 0}
            for axis in reversed(steps):
                index, at[axis] = jnp.divmod(index, _as_index(steps[axis]))
            return body(at, state)

        count = _as_index(math.prod(steps.values()))
        return lax.fori_loop(_as_index(0), count, step, state)  # type: ignore[no-any-return]

    def over_keys(
        self,
        at: ByAxis,
        body: Callable[[Tile, ByAxis, State], State],
        state: State,
        owned: tuple[str, ...],
    ) -> State:
        """Visits the tiles within the queries' ranges. On the axes `owned`, overlap is hidden."""
        queries, first, stop = self.tile(at), _as_index(0), _as_index(self._steps["S"])
        if "key_begin" in self._stacks:
            first = lax.reduce_min(queries.load("key_begin"), (0, 1)) // _TILE_SIZE
        if "key_end" in self._stacks:
            stop = _count_tiles(lax.reduce_max(queries.load("key_end"), (0, 1)))

        def step(index: Array, state: State) -> State:
            here = {**at, "S": index}
            return body(self.tile(here, owned), here, state)

        return lax.fori_loop(first, stop, step, state)  # type: ignore[no-any-return]

    def tile(self, at: ByAxis, owned: tuple[str, ...] = ()) -> Tile:
        return Tile(
            self._problem.settings,
            self._stacks,
            functools.partial(self._load_operand, at),
            first=self._first(at),
            sizes=self._tile,
            begin={axis: at[axis] * _TILE_SIZE for axis in owned},
            end={},
        )

    def load(self, array: Array, stack: Stack, at: ByAxis) -> Array:
        shape = (1, *stack.block_shape(self._tile))
        return lax.dynamic_slice(array, self._corner(stack, at), shape)[0]

    def store(self, array: Array, stack: Stack, at: ByAxis, block: Array) -> Array:
        block = block.reshape(1, *stack.block_shape(self._tile)).astype(array.dtype)
        return lax.dynamic_update_slice(array, block, self._corner(stack, at))

    def _load_operand(self, at: ByAxis, name: str) -> Array:
        return self.load(self._arrays[name], self._stacks[name], at)

    def _first(self, at: ByAxis) -> ByAxis:
        last = {axis: _as_index(self._sizes[axis] - self._tile[axis]) for axis in TOKENS}
        return {axis: jnp.minimum(at[axis] * _TILE_SIZE, last[axis]) for axis in TOKENS}

    def _corner(self, stack: Stack, at: ByAxis) -> list[Array]:
        sizes = {axis: _as_index(size) for axis, size in self._sizes.items()}
        return [_as_index(x) for x in stack.locate({**at, **self._first(at)}, sizes)]


def _count_tiles(length: Any) -> Any:
    return (length + _TILE_SIZE - 1) // _TILE_SIZE


def _as_index(number: Any) -> Array:
    return jnp.asarray(number).astype(jnp.int32)
