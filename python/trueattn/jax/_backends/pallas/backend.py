"""The forward and the backward kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from trueattn._arrays import Arrays
from trueattn._operands import Scalars
from trueattn.jax._backends.pallas.grid import LANES, SUBLANES, Grid, Step, steps_of, widest_row
from trueattn.jax._backends.pallas.tile_classes import tables_fit
from trueattn.jax._backends.tiled import softmax
from trueattn.jax._backends.tiled.backend import Problem, TiledBackend
from trueattn.jax._backends.tiled.operands import Stack, flat_index
from trueattn.jax._backends.tiled.tile import Tile
from trueattn.jax._backends.xla import XlaBackend

# What one backward kernel may spend on sums that it keeps across tiles.
_MAX_SUM_BYTES = 6 * 2**20
# With wider heads, those sums and the two buffers of each smallest block outgrow vector memory.
_MAX_ROW_BYTES = 4096


@dataclass(frozen=True)
class PallasBackend(TiledBackend):
    # As `pallas_call` takes it.
    interpret: Any
    # What Mosaic cannot express goes to the XLA back end, and does not raise.
    falls_back: bool = False

    def tangent(self, arrays: Arrays, scalars: Scalars, results: Mapping[str, Any]) -> Arrays:
        return XlaBackend().tangent(arrays, scalars, results)

    def forward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        if self._declines(problem):
            return XlaBackend().forward_kernel(problem, results)
        grid = Grid(problem, list(problem.sizes))
        rows, keys = grid.tile["T"], grid.summed(results["out"])
        shapes = softmax.Running((rows, 1), (rows, 1), (rows, results["out"].shape[-1]))

        def kernel(step: Step) -> None:
            def load() -> softmax.Running:
                return softmax.Running(*[ref[...] for ref in step.scratch.values()])

            def store(state: softmax.Running) -> None:
                for ref, value in zip(step.scratch.values(), state, strict=True):
                    ref[...] = value

            pl.when(grid.is_first(step.at, keys))(lambda: store(softmax.start(step.tile)))
            step.unless_hidden(lambda tile: store(softmax.fold(tile, load())))

            @pl.when(grid.is_last(step.at, keys))
            def _() -> None:
                for name, block in softmax.finish(problem.settings, load()).items():
                    if name != "out":
                        block = jnp.broadcast_to(block, (rows, LANES)).T[:1]
                    step.results[name][...] = block.astype(results[name].dtype)

        return grid.launch(
            kernel,
            results,
            shapes._asdict(),
            name="trueattn_forward",
            tile_order=("T", "S"),
            interpret=self.interpret,
        )

    def backward_kernel(self, problem: Problem, results: Mapping[str, Stack]) -> Arrays:
        """A kernel is ordered for one gradient, and takes along those whose sums fit too."""
        if self._declines(problem):
            return XlaBackend().backward_kernel(problem, results)
        waiting = sorted(results, key=lambda name: name not in ("d_k", "d_v"))
        gradients: Arrays = {}
        while waiting:
            own = results[waiting[0]].axes
            grid = Grid(problem, sorted(problem.sizes, key=lambda axis: axis not in own))
            taken, spent = {}, 0
            for name in waiting:
                cost = _padded_bytes(_sum_shape(grid, results[name]))
                if spent + cost <= _MAX_SUM_BYTES:
                    taken[name], spent = results[name], spent + cost
            gradients |= self._sum_gradients(grid, taken)
            waiting = [name for name in waiting if name not in taken]
        return gradients

    def _sum_gradients(self, grid: Grid, results: Mapping[str, Stack]) -> Arrays:
        def kernel(step: Step) -> None:
            slots = {
                x: flat_index(grid.revisited(y), step.at, grid.steps) for x, y in results.items()
            }

            def clear(name: str) -> None:
                step.scratch[name][slots[name]] = jnp.zeros(step.results[name].shape, jnp.float32)

            def add(tile: Tile) -> None:
                for name, share in softmax.gradient_shares(tile, results).items():
                    step.scratch[name][slots[name]] += share

            def write(name: str) -> None:
                factor = softmax.gradient_factor(grid.problem.settings, name)
                total = step.scratch[name][slots[name]] * factor
                step.results[name][...] = total.astype(results[name].dtype)

            for name, stack in results.items():
                pl.when(grid.is_first(step.at, grid.summed(stack)))(partial(clear, name))
            step.unless_hidden(add)
            for name, stack in results.items():
                pl.when(grid.is_last(step.at, grid.summed(stack)))(partial(write, name))

        # With keys in the rows, the statistics are read as they lie, and only dQ needs a transpose.
        return grid.launch(
            kernel,
            results,
            {name: _sum_shape(grid, stack) for name, stack in results.items()},
            name=f"trueattn_backward_{'_'.join(results)}",
            tile_order=("S", "T"),
            interpret=self.interpret,
        )

    def _declines(self, problem: Problem) -> bool:
        error = _obstacle(problem)
        if error is not None and not self.falls_back:
            raise type(error)(f'{error} in the "pallas" back end. Use "xla" or "auto"')
        return error is not None


def _obstacle(problem: Problem) -> Exception | None:
    q, k = problem.arrays["q"], problem.arrays["k"]
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return TypeError(f"q has type {q.dtype}; expected bfloat16 or float32")
    if problem.settings.expressions:
        return NotImplementedError("score_mod or mask_mod is given; expected neither")
    if any(map(jax.export.is_symbolic_dim, problem.sizes.values())):
        return TypeError(f"q and k have shapes {q.shape} and {k.shape}; expected no symbolic size")
    if widest_row(problem) > _MAX_ROW_BYTES:
        return ValueError(
            f"q and v have head sizes {q.shape[-1]} and {problem.arrays['v'].shape[-1]}; expected"
            f" at most {_MAX_ROW_BYTES // q.dtype.itemsize} for {q.dtype}"
        )
    if not tables_fit(steps_of(problem)):
        return ValueError(
            f"q has {q.shape[-3]} tokens and k has {k.shape[-3]}; expected few enough tiles for"
            " their classes to fit scalar memory"
        )
    return None


def _sum_shape(grid: Grid, result: Stack) -> tuple[int, ...]:
    blocks = math.prod(grid.steps[axis] for axis in grid.revisited(result))
    return (blocks, *result.block_shape(grid.tile))


def _padded_bytes(shape: tuple[int, ...]) -> int:
    blocks, rows, columns = shape
    return (
        4 * blocks * int(pl.cdiv(rows, SUBLANES)) * SUBLANES * int(pl.cdiv(columns, LANES)) * LANES
    )
