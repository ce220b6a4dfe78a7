"""Runs a list of expressions on a tile, as src/functions/ has it for the native kernels."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from trueattn._arrays import Array
from trueattn._expressions import operands_of, places_needed
from trueattn._operands import TABLES, Op

_FARTHEST_INDEX = 2**30 - 1


def _is_real(x: Array) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def _power(x: Array, y: Array) -> Array:
    if _is_real(x):
        return x**y

    def step(bit: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        product, square = state
        return jnp.where(y >> bit & 1, product * square, product), square * square

    whole, _ = lax.fori_loop(0, 63, step, (jnp.ones_like(x + y), x))
    return jnp.where((y < 0) & (abs(x) != 1), 0, whole)


_ARITHMETIC: dict[int, Callable[..., Array]] = {
    Op.ADD: jnp.add, Op.SUBTRACT: jnp.subtract, Op.MULTIPLY: jnp.multiply, Op.DIVIDE: jnp.divide,
    Op.FLOOR_DIVIDE: jnp.floor_divide, Op.FLOOR_REMAINDER: jnp.remainder,
    Op.TRUNC_DIVIDE: lambda x, y: (
        jnp.trunc(x / y) if _is_real(x) else lax.div(*jnp.broadcast_arrays(x, y))
    ),
    Op.TRUNC_REMAINDER: jnp.fmod, Op.POWER: _power, Op.MINIMUM: jnp.minimum,
    Op.MAXIMUM: jnp.maximum, Op.LESS: jnp.less, Op.LESS_EQUAL: jnp.less_equal, Op.EQUAL: jnp.equal,
    Op.NOT_EQUAL: jnp.not_equal, Op.AND: jnp.bitwise_and, Op.OR: jnp.bitwise_or,
    Op.XOR: jnp.bitwise_xor, Op.SHIFT_LEFT: jnp.left_shift, Op.SHIFT_RIGHT: jnp.right_shift,
    Op.NEGATE: jnp.negative, Op.ABS: lambda x: x * jnp.sign(x), Op.FLOOR: jnp.floor,
    Op.STOP_GRADIENT: lax.stop_gradient, Op.TO_REAL: jnp.asarray, Op.EXP: jnp.exp,
    Op.EXP2: lambda x: 2.0**x, Op.EXPM1: jnp.expm1, Op.LOG: jnp.log, Op.LOG2: jnp.log2,
    Op.LOG1P: jnp.log1p, Op.SQRT: jnp.sqrt, Op.RSQRT: lax.rsqrt, Op.TANH: jnp.tanh,
    Op.SIGMOID: lax.logistic, Op.ERF: lax.erf, Op.SIN: jnp.sin, Op.COS: jnp.cos,
    Op.TO_INTEGER: lambda x: x.astype(jnp.int64),
}  # fmt: skip


class _Value(NamedTuple):
    array: Array
    # Where an index on the way here was out of range, or an integer was divided by 0.
    fault: Any = False
    # How a real is made of real operands: their places, and a function of their values.
    operands: tuple[int, ...] = ()
    function: Any = None
    # Of a real load: its element in the tables.
    element: Array = None


class Evaluation:
    """One function's values on a tile. `leaves` gives those of the operations SCORE to KEY."""

    def __init__(
        self,
        expressions: Sequence[int],
        constants: Sequence[float],
        returned_by: int,
        leaves: Mapping[int, Array],
        table: Callable[[str], Array],
        real: Any,
    ) -> None:
        self._list = [expressions[at : at + 4] for at in range(0, len(expressions), 4)]
        self._constants, self._leaves, self._table, self._real = constants, leaves, table, real
        self._result = next(x for operation, x, *_ in self._list if operation == returned_by)
        self._values: dict[int, _Value] = {}
        for place in places_needed(expressions, self._result):
            self._values[place] = self._evaluate(*self._list[place])

    @property
    def result(self) -> Array:
        return self._values[self._result].array

    @property
    def fault(self) -> Any:
        return self._values[self._result].fault

    def pull_back(self, cotangent: Array, by_tables: bool) -> tuple[Array, Array | None]:
        """The gradients of the score and of the real tables. A zero passes none on, even a NaN."""
        of_score = jnp.zeros_like(cotangent)
        of_tables = jnp.zeros(self._table(TABLES[0]).shape, self._real) if by_tables else None
        gradients = {self._result: cotangent} if _is_real(self.result) else {}
        for place in reversed(self._values):
            gradient, value = gradients.pop(place, None), self._values[place]
            if gradient is None:
                continue
            if self._list[place][0] == Op.SCORE:
                of_score += gradient
            elif value.element is not None and by_tables:
                of_tables = _add_in_order(of_tables, value.element, gradient)
            elif value.operands:
                given = [
                    jnp.broadcast_to(self._values[x].array, gradient.shape) for x in value.operands
                ]
                shares = jax.vjp(value.function, *given)[1](gradient)
                for x, share in zip(value.operands, shares, strict=True):
                    # A gradient of 0 may still have a tangent, so nothing else is selected away.
                    is_void = (gradient == 0) & jnp.isnan(share)
                    gradients[x] = gradients.get(x, 0) + jnp.where(is_void, 0, share)
        return of_score, of_tables

    def _evaluate(self, operation: int, a: int, b: int, c: int) -> _Value:
        if operation == Op.SCORE:
            return _Value(self._leaves[operation])
        if operation <= Op.KEY:
            index = self._leaves[operation].astype(jnp.int64)
            return _Value(index, (index < -_FARTHEST_INDEX) | (index > _FARTHEST_INDEX))
        if operation == Op.INTEGER:
            return _Value(jnp.asarray(a, bool if a in (0, 1) else jnp.int64))
        if operation == Op.REAL:
            return _Value(jnp.asarray(self._constants[a], self._real))
        if operation == Op.WRAP:
            x, low = self._values[a], -(2 ** (b - 1)) * c
            return _Value((x.array.astype(jnp.int64) - low & 2**b - 1) + low, x.fault)
        if operation == Op.INDEX:
            x, outer = self._values[a], self._index(c)
            at = x.array.astype(jnp.int64)
            is_outside = (at < -b) | (at >= b)
            return _Value(outer.array * b + at % max(b, 1), x.fault | outer.fault | is_outside)
        if operation >= Op.LOAD_REAL:
            return self._load(TABLES[operation - Op.LOAD_REAL], self._index(a), b)
        if operation == Op.WHERE:
            condition, x, y = (self._values[place] for place in (a, b, c))
            choose = functools.partial(jnp.where, condition.array != 0)
            return self._apply(choose, (b, c), condition.fault | choose(x.fault, y.fault), True)
        return self._arithmetic(operation, operands_of(operation, a, b, c))

    def _index(self, place: int) -> _Value:
        return _Value(jnp.zeros((), jnp.int64)) if place < 0 else self._values[place]

    def _load(self, name: str, index: _Value, start: int) -> _Value:
        table, element = self._table(name), index.array + start
        dtype = self._real if name == TABLES[0] else bool if name == TABLES[2] else jnp.int64
        if table.size == 0:
            return _Value(jnp.zeros((), dtype), True)
        loaded = jnp.take(table, element, mode="clip").astype(dtype)
        return _Value(loaded, index.fault, element=element if name == TABLES[0] else None)

    def _arithmetic(self, operation: int, places: tuple[int, ...]) -> _Value:
        values = [self._values[place] for place in places]
        fault = functools.reduce(operator.or_, [x.fault for x in values])
        is_logic = Op.AND <= operation <= Op.XOR and all(x.array.dtype == bool for x in values)
        if is_logic and operation != Op.XOR:  # A sound operand that settles it guards the other.
            for x in values:
                fault = fault & (x.fault | (x.array == (operation == Op.AND)))
        is_division = Op.FLOOR_DIVIDE <= operation <= Op.TRUNC_REMAINDER
        if is_division and not any(_is_real(x.array) for x in values):
            fault = fault | (values[1].array == 0)
        is_real = operation == Op.DIVIDE or Op.TO_REAL <= operation <= Op.COS
        return self._apply(_ARITHMETIC[operation], places, fault, is_logic, is_real)

    def _apply(
        self,
        function: Any,
        places: tuple[int, ...],
        fault: Any,
        keeps_bools: bool,
        is_real: bool = False,
    ) -> _Value:
        arrays = [self._values[place].array for place in places]
        reals = [at for at, x in enumerate(arrays) if _is_real(x)]
        dtype = self._real if reals or is_real else jnp.int64
        if not (keeps_bools and all(x.dtype == bool for x in arrays)):
            arrays = [x.astype(dtype) for x in arrays]

        def of_reals(*given: Array) -> Array:
            changed = dict(zip(reals, given, strict=True))
            return function(*[changed.get(at, x) for at, x in enumerate(arrays)])

        return _Value(function(*arrays), fault, tuple(places[at] for at in reals), of_reals)


def _log2_ceiling(count: Any) -> Array:
    return 32 - lax.clz(jnp.asarray(count - 1).astype(jnp.int32))


def _add_in_order(sums: Array, elements: Array, terms: Array) -> Array:
    """A scatter's own sums take any order on a GPU, and lose precision everywhere."""
    elements = lax.expand_dims(elements, range(terms.ndim - elements.ndim))
    terms = terms.sum(
        [axis for axis, size in enumerate(elements.shape) if size == 1], keepdims=True
    )
    elements, terms = lax.sort((elements.ravel(), terms.ravel()), is_stable=True, num_keys=1)

    def double_reach(step: Array, totals: Array) -> Array:
        back = 1 << step
        joins = (jnp.roll(elements, back) == elements) & (jnp.arange(elements.size) >= back)
        return totals + jnp.where(joins, jnp.roll(totals, back), 0)

    totals = lax.fori_loop(0, _log2_ceiling(elements.size), double_reach, terms)
    is_last = jnp.append(elements[1:] != elements[:-1], True)
    return sums.at[jnp.where(is_last, elements, sums.size)].add(totals, mode="drop")
