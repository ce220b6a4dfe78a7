"""What a jaxpr's variable may be while it is translated.

One that depends on the function's arguments is `Unrolled` or a `Part`. Any other is an array.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from trueattn._expressions import BOOLS, INTEGERS, MAX_EXPRESSIONS, REALS, Recorder
from trueattn._operands import Op


@dataclass(frozen=True)
class Unrolled:
    """An expression for each element."""

    places: NDArray[np.int64]


@dataclass(frozen=True)
class Part:
    """A captured array with some axes indexed."""

    table: Any
    # For each of the table's axes an expression, or None.
    indices: tuple[int | None, ...]
    # For each axis of its own the table's axis, or None if it has size 1.
    axes: tuple[int | None, ...]

    @staticmethod
    def of(table: Any) -> "Part":
        return (
            table
            if isinstance(table, Part)
            else Part(table, (None,) * table.ndim, (*range(table.ndim),))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(1 if axis is None else self.table.shape[axis] for axis in self.axes)

    def at(self, own_axis: int, index: int) -> "Part":
        """The axis stays, with size 1."""
        axis = self.axes[own_axis]
        indices = [index if at == axis else x for at, x in enumerate(self.indices)]
        return Part(self.table, (*indices,), (*[None if x == axis else x for x in self.axes],))


def is_traced(value: Any) -> bool:
    return isinstance(value, (Unrolled, Part))


def is_real(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


class Trace(Recorder):
    # Within a function that has one of JAX's own rules, whose slope at a kink is the mean one.
    is_in_rule = False

    def real(self, value: float) -> int:
        """JAX's caches take -0.0 for 0.0."""
        if value == 0 and math.copysign(1, value) < 0:
            return self.emit(Op.NEGATE, super().real(0.0))
        return super().real(value)

    def flat_at(self, result: int, x: int, edges: list[int]) -> int:
        """`result`, with no gradient where x is at an edge."""
        flat = self.emit(Op.STOP_GRADIENT, result)
        for edge in edges:
            result = self.emit(Op.WHERE, self.emit(Op.EQUAL, x, edge), flat, result)
        return result

    def wrapped(self, place: int, dtype: Any) -> int:
        """An integer's value in its type."""
        if is_real(dtype) or dtype in (np.bool_, np.int64):
            return place
        if not jnp.issubdtype(dtype, jnp.integer) or dtype == np.uint64:
            raise TypeError(
                f"a function uses {dtype}; expected floats, bools, or integers up to int64"
            )
        limits = jnp.iinfo(dtype)
        return self.emit(Op.WRAP, place, limits.bits, int(limits.min < 0))

    def expression(self, place: int) -> list[int]:
        return self.words[4 * place : 4 * place + 4]

    def unroll(self, value: Any) -> NDArray[np.int64]:
        if isinstance(value, Unrolled):
            return value.places
        if isinstance(value, np.ndarray) and value.ndim == 0:
            number = value.item()
            return np.array(
                self.real(number) if is_real(value.dtype) else self.integer(int(number))
            )
        part = Part.of(value)
        if math.prod(part.shape) > MAX_EXPRESSIONS:
            raise ValueError(
                f"a function computes with an array of shape {part.shape}; expected single elements"
                " of it, or a short vector"
            )
        places = np.empty(part.shape, np.int64)
        for at in np.ndindex(part.shape):
            element = part
            for axis, index in enumerate(at):
                if part.axes[axis] is not None:
                    element = element.at(axis, self.integer(index))
            places[at] = self._load(element)
        return places

    def _load(self, element: Part) -> int:
        outer, dtype = -1, element.table.dtype
        for index, size in zip(element.indices, element.table.shape, strict=True):
            assert index is not None
            outer = self.index(index, size, outer)
        sort = REALS if is_real(dtype) else BOOLS if dtype == np.bool_ else INTEGERS
        return self.wrapped(self.load(sort, element.table, outer), dtype)
