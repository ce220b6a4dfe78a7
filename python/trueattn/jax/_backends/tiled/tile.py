"""The score formula on one tile, as src/formulas/attention/score.inl has it for the native kernels.

Mosaic compiles this too, so every value is a scalar or has two axes, and masks are made at the
tile's full shape from 32-bit integers.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from trueattn._arrays import Array
from trueattn._operands import Op
from trueattn.jax._backends.tiled.functions import Evaluation
from trueattn.jax._backends.tiled.operands import ByAxis, Stack
from trueattn.jax._backends.tiled.terms import LENGTH_OF, SEGMENT_WORDS, Settings


@dataclass(frozen=True)
class Tile:
    settings: Settings
    stacks: Mapping[str, Stack]
    # Gives an operand's block, as it lies in its stack.
    load: Callable[[str], Array]
    # The index of the first query and key, and how many there are.
    first: ByAxis
    sizes: ByAxis
    # Tokens before `begin` or from `end` on are another tile's, or lie outside the array.
    begin: ByAxis
    end: ByAxis
    # The axes of the scores' rows and columns.
    order: tuple[str, str] = ("T", "S")
    # Every pair is known to be visible.
    is_full: bool = False
    # The compiler may fuse a product into the sum that follows it, as LLVM does.
    contracts: bool = True

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(self.sizes[axis] for axis in self.order)

    def term(self, name: str) -> Array:
        """A term, turned so that it broadcasts to the scores."""
        block, matrix = self.load(name), self.stacks[name].matrix
        if jnp.issubdtype(block.dtype, jnp.floating):
            block = block.astype(self.settings.sum_type)
        elif block.dtype.itemsize < 4:
            block = block.astype(jnp.int32)
        if matrix == (None, None):
            return block[0, 0]
        if matrix[1] == self.order[1]:
            return block
        return block.T if matrix[0] else jnp.expand_dims(block[0], -1)

    def summed_like(self, name: str, scores: Array) -> Array:
        """The reverse of `term`, for a gradient."""
        matrix = self.stacks[name].matrix
        if matrix[1] not in (None, self.order[1]):
            scores = scores.T
        if matrix[0] is None:
            scores = scores.sum(0, keepdims=True)
        return scores.sum(1, keepdims=True) if matrix[1] is None else scores

    def products(self, of_queries: Array, of_keys: Array) -> Array:
        """The dot product of each query's row with each key's."""
        rows = (of_queries, of_keys) if self.order[0] == "T" else (of_keys, of_queries)
        return self._matmul(rows[0], rows[1], 1)

    def weighted_sum(self, weights: Array, name: str) -> Array:
        """Sums the rows of an operand over its tokens, for each token of the other axis."""
        rows, axis = self.load(name), self.stacks[name].matrix[0]
        assert axis is not None
        if not self.is_full and (real := self._is_real(axis, rows.shape)) is not None:
            # A weight of 0 does not cancel a NaN.
            rows = jnp.where(real, rows.astype(self.settings.sum_type), 0).astype(rows.dtype)
        if axis != self.order[1]:
            # XLA folds a transpose with one use into the product, which then sums in another order.
            weights = unfused(weights.T) if self.contracts else weights.T
        return self._matmul(weights, rows, 0)

    def _matmul(self, left: Array, right: Array, right_axis: int) -> Array:
        # float16 has too small a range for weights and their gradients. Pallas lowers the products
        # with a single row by itself, and only in float32.
        is_narrow = right.dtype == jnp.bfloat16 and (right_axis, right.shape[0]) != (1, 1)
        dtype = right.dtype if is_narrow else self.settings.sum_type
        return lax.dot_general(
            left.astype(dtype),
            right.astype(dtype),
            (((1,), (right_axis,)), ((), ())),
            precision=lax.Precision.DEFAULT if is_narrow else lax.Precision.HIGHEST,
            preferred_element_type=self.settings.sum_type,
        )

    def logits(self) -> tuple[Array, Array | None, Evaluation | None]:
        """The logits; the score's derivative by scale * dot, unless it is 1; the score function."""
        dots, slope = self.products(self.load("q"), self.load("k")), None
        scale, softcap = self.settings.scale, self.settings.softcap
        if "scales" in self.stacks:
            dots, slope = dots * self.term("scales"), self.term("scales")
        if softcap is None:
            logits = dots * scale
        else:
            squashed = jnp.tanh(dots * (scale / softcap))
            logits, of_cap = squashed * softcap, 1 - squashed * squashed
            slope = of_cap if slope is None else slope * of_cap
        if "bias" in self.stacks:
            logits = logits + self.term("bias")
        if "alibi_slopes" in self.stacks:
            logits = logits - self.term("alibi_slopes") * self.distances()
        function = self._evaluate(Op.RETURN_SCORE, logits)
        if function is not None:
            result = jnp.where(function.fault, np.nan, function.result.astype(logits.dtype))
            # In forward mode a constant -inf also drops the pair's tangent, which may be NaN.
            logits = jnp.where((logits == -np.inf) | (result == -np.inf), -np.inf, result)
        if self._mask_function is not None:
            logits = jnp.where(self._mask_function.fault & (logits != -np.inf), np.nan, logits)
        return self.hide(logits, -np.inf), slope, function

    def distances(self) -> Array:
        """What ALiBi's slope multiplies."""
        near = (self.term("near") - self._indices("S")).astype(self.settings.sum_type)
        return jnp.abs(near + self.term("far"))

    def _evaluate(self, returned_by: int, scores: Array = None) -> Evaluation | None:
        expressions, constants = self.settings.expressions, self.settings.constants
        if returned_by not in expressions[::4]:
            return None
        keys = self.first["S"] + jnp.arange(self.sizes["S"])
        leaves = {
            Op.SCORE: scores,
            Op.BATCH: self.term("entry_numbers"),
            Op.HEAD: self.term("head_numbers"),
            Op.QUERY: self.term("positions"),
            Op.KEY: jnp.expand_dims(keys, self.order.index("T")) + self.term("key_origin"),
        }
        return Evaluation(
            expressions,
            constants,
            returned_by,
            leaves,
            lambda name: self.load(name)[0],
            self.settings.sum_type,
        )

    @functools.cached_property
    def _mask_function(self) -> Evaluation | None:
        return self._evaluate(Op.RETURN_MASK)

    def hide(self, scores: Array, filler: float) -> Array:
        """Selects and never adds, so that hiding overrides a NaN."""
        if self.visible is not None:
            return jnp.where(self.visible, scores, filler)
        # The select of partial tiles rounds too. An unrounded logit could exceed its maximum.
        return unfused(scores) if self.contracts else scores

    def drop(self, scores: Array) -> Array:
        """Zeroes what dropout drops, and leaves the rest unscaled."""
        return scores if self._kept is None else jnp.where(self._kept, scores, 0)

    @functools.cached_property
    def visible(self) -> Array | None:
        if self.is_full:
            return None
        tests = [x for axis in self.order for x in self._bounds(axis, self._indices(axis))]
        if "key_begin" in self.stacks:
            tests.append(self._indices("S") >= self.term("key_begin"))
        if "key_end" in self.stacks:
            tests.append(self._indices("S") < self.term("key_end"))
        for of_queries, of_keys in SEGMENT_WORDS:
            if of_queries in self.stacks:
                tests.append(self._spread(of_queries) == self._spread(of_keys))
        if "mask" in self.stacks:
            tests.append(self._spread("mask") != 0)
        if (function := self._mask_function) is not None:
            tests.append(jnp.broadcast_to((function.result != 0) | function.fault, self.shape))
        return _all(tests)

    @functools.cached_property
    def _kept(self) -> Array | None:
        if "q_dropout_words_0" not in self.stacks:
            return None
        a, b, c, d = (self._spread(f"{x}_dropout_words_{at}") for x in ("q", "kv") for at in (0, 1))
        return a * c + b * d >= np.uint32(self.settings.keep_threshold)

    def _spread(self, name: str) -> Array:
        return jnp.broadcast_to(self.term(name), self.shape)

    def _indices(self, axis: str) -> Array:
        return self.first[axis] + lax.broadcasted_iota(
            jnp.int32, self.shape, self.order.index(axis)
        )

    def _bounds(self, axis: str, indices: Array) -> list[Array]:
        tests = [indices >= self.begin[axis]] if axis in self.begin else []
        return [*tests, indices < self.end[axis]] if axis in self.end else tests

    def _is_real(self, axis: str, shape: tuple[Any, ...]) -> Array | None:
        """Which rows of a block are this tile's own, and no padding."""
        indices = self.first[axis] + lax.broadcasted_iota(jnp.int32, shape, 0)
        counted = [indices < self.term(LENGTH_OF[axis])] if LENGTH_OF[axis] in self.stacks else []
        return _all(self._bounds(axis, indices) + counted)


def unfused(product: Array) -> Array:
    """Keeps a product out of a fused multiply-add, so that it is rounded whatever follows it."""
    return jnp.where(jnp.isnan(product), np.nan, product)


def _all(tests: list[Array]) -> Array | None:
    return functools.reduce(operator.and_, tests) if tests else None
