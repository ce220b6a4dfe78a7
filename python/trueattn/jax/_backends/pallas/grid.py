"""A kernel's walk over the axes of the work, and its launch."""

import functools
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from trueattn._arrays import Array, Arrays
from trueattn.jax._backends.pallas.tile_classes import FULL, PARTIAL, TileClasses
from trueattn.jax._backends.tiled.backend import Problem
from trueattn.jax._backends.tiled.operands import TOKENS, ByAxis, Stack
from trueattn.jax._backends.tiled.tile import Tile

LANES, SUBLANES = 128, 8
# A block of a bias or mask takes as much memory as the scores.
MAX_BIAS_ROWS = 256


def widest_row(problem: Problem) -> int:
    """The bytes of one token's head."""
    return max(int(problem.arrays[x].shape[-1] * problem.arrays[x].dtype.itemsize) for x in "kv")


def tile_sizes(problem: Problem) -> dict[str, int]:
    """Sized for the 16 MiB of vector memory that v4 has. No batch size or head count has a say."""
    stacks, row_bytes = problem.stacks, widest_row(problem)
    size = 512 if row_bytes <= 512 else 256 if row_bytes <= 1024 else 128
    has_matrix_terms = any(all(stack.matrix) for stack in stacks.values())
    sizes = {"T": min(size, MAX_BIAS_ROWS) if has_matrix_terms else size, "S": size}
    return {axis: min(sizes[axis], problem.sizes[axis]) for axis in TOKENS}


def steps_of(problem: Problem) -> dict[str, int]:
    tile = tile_sizes(problem)
    return {axis: pl.cdiv(size, tile.get(axis, 1)) for axis, size in problem.sizes.items()}


@dataclass(frozen=True)
class Step:
    """What a kernel sees at one point of the grid."""

    at: ByAxis
    tile: Tile
    # None if all tiles are full.
    tile_class: Array | None
    results: Mapping[str, Any]
    scratch: Mapping[str, Any]

    def unless_hidden(self, body: Callable[[Tile], None]) -> None:
        """Only partial tiles pay for masking."""
        full = functools.partial(body, replace(self.tile, is_full=True))
        if self.tile_class is None:
            full()
        else:
            pl.when(self.tile_class == FULL)(full)
            pl.when(self.tile_class == PARTIAL)(functools.partial(body, self.tile))


class Grid:
    """The steps run in order, which fixes the order of every sum.

    Tiles at the end of an axis hang over, and what they read there is arbitrary.
    """

    def __init__(self, problem: Problem, order: Sequence[str]) -> None:
        self.problem, self.tile, self.steps = problem, tile_sizes(problem), steps_of(problem)
        self._inner = max(TOKENS, key=order.index)
        self.order = [axis for axis in order if self.steps[axis] > 1] or [self._inner]

    def summed(self, result: Stack) -> list[str]:
        return [axis for axis in self.order if axis not in result.axes]

    def revisited(self, result: Stack) -> list[str]:
        """The result's own axes that are walked again for each term of its sum."""
        first = min(map(self.order.index, self.summed(result)), default=len(self.order))
        return [axis for axis in self.order[first:] if axis in result.axes]

    def is_first(self, at: ByAxis, axes: Collection[str]) -> Any:
        return functools.reduce(operator.and_, [at[axis] == 0 for axis in axes], True)

    def is_last(self, at: ByAxis, axes: Collection[str]) -> Any:
        return functools.reduce(operator.and_, [at[x] == self.steps[x] - 1 for x in axes], True)

    def launch(
        self,
        kernel: Callable[[Step], None],
        results: Mapping[str, Stack],
        scratch: Mapping[str, tuple[int, ...]],
        *,
        name: str,
        tile_order: tuple[str, str],
        interpret: Any,
    ) -> Arrays:
        """`scratch` holds the shapes of float32 buffers in vector memory."""
        problem, stacks, operands = self.problem, self.problem.stacks, self.problem.stacked()
        classes = TileClasses(problem, self.tile, self.steps, self._inner)
        ends = {x: problem.sizes[x] for x in TOKENS if problem.sizes[x] % self.tile[x]}

        def body(*refs: Any) -> None:
            remaining = iter(refs)
            tables = [next(remaining) for _ in classes.tables]
            inputs, outputs, buffers = (
                {name: next(remaining) for name in names} for names in (stacks, results, scratch)
            )
            at = self._place([pl.program_id(axis) for axis in range(len(self.order))])
            first = {axis: at[axis] * self.tile[axis] for axis in TOKENS}
            tile = Tile(
                problem.settings,
                stacks,
                lambda name: inputs[name][...],
                first,
                self.tile,
                begin={},
                end=ends,
                order=tile_order,
                contracts=bool(interpret),
            )
            kernel(
                Step(at, tile, classes.class_at(at, tables) if tables else None, outputs, buffers)
            )

        parallel = self._count_parallel(results)
        # Mosaic has no 64-bit numbers.
        with jax.enable_x64(False):
            made = pl.pallas_call(
                body,
                out_shape=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in results.values()],
                grid_spec=pltpu.PrefetchScalarGridSpec(
                    num_scalar_prefetch=len(classes.tables),
                    grid=tuple(self.steps[axis] for axis in self.order),
                    in_specs=[self._spec(x, classes.nearest_visible) for x in stacks.values()],
                    out_specs=[
                        self._spec(x, functools.partial(self._parked, x)) for x in results.values()
                    ],
                    scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in scratch.values()],
                ),
                compiler_params=pltpu.CompilerParams(
                    dimension_semantics=[
                        "parallel" if index < parallel else "arbitrary"
                        for index in range(len(self.order))
                    ]
                ),
                interpret=interpret,
                name=name,
            )(*classes.tables, *operands.values())
        return dict(zip(results, made, strict=True))

    def _count_parallel(self, results: Mapping[str, Stack]) -> int:
        """Cores may share the axes that come before any sum."""
        summed = [self.order.index(x) for stack in results.values() for x in self.summed(stack)]
        return min(summed, default=len(self.order))

    def _place(self, indices: Sequence[Any]) -> ByAxis:
        return dict.fromkeys(self.steps, 0) | dict(zip(self.order, indices, strict=True))

    def _spec(self, stack: Stack, move: Callable[[ByAxis, Any], ByAxis]) -> pl.BlockSpec:
        def index(*arguments: Any) -> tuple[Any, ...]:
            indices, tables = arguments[: len(self.order)], arguments[len(self.order) :]
            return stack.locate(move(self._place(indices), tables), self.steps)

        return pl.BlockSpec((None, *stack.block_shape(self.tile)), index)

    def _parked(self, result: Stack, at: ByAxis, _: Any) -> ByAxis:
        """Pallas writes a block back when its index changes, so that waits for the last round."""
        parked = dict(at)
        for axis in self.revisited(result):
            outer = [x for x in self.summed(result) if self.order.index(x) < self.order.index(axis)]
            parked[axis] = jnp.where(self.is_last(at, outer), at[axis], 0)
        return parked
