"""JAX's primitives as expressions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from trueattn._expressions import unsupported
from trueattn._operands import Op
from trueattn.jax._functions.values import Part, Trace, Unrolled, is_real

_DIRECT = {
    "add": Op.ADD, "add_any": Op.ADD, "sub": Op.SUBTRACT, "mul": Op.MULTIPLY, "pow": Op.POWER,
    "rem": Op.TRUNC_REMAINDER, "min": Op.MINIMUM, "max": Op.MAXIMUM, "lt": Op.LESS,
    "le": Op.LESS_EQUAL, "eq": Op.EQUAL, "ne": Op.NOT_EQUAL, "and": Op.AND, "or": Op.OR,
    "xor": Op.XOR, "shift_left": Op.SHIFT_LEFT, "shift_right_arithmetic": Op.SHIFT_RIGHT,
    "neg": Op.NEGATE, "floor": Op.FLOOR, "stop_gradient": Op.STOP_GRADIENT,
    "exp": Op.EXP, "exp2": Op.EXP2, "expm1": Op.EXPM1, "log": Op.LOG, "log2": Op.LOG2,
    "log1p": Op.LOG1P, "sqrt": Op.SQRT, "rsqrt": Op.RSQRT, "tanh": Op.TANH, "logistic": Op.SIGMOID,
    "erf": Op.ERF, "sin": Op.SIN, "cos": Op.COS,
}  # fmt: skip
_REDUCTIONS = {
    "reduce_sum": Op.ADD, "reduce_prod": Op.MULTIPLY, "reduce_min": Op.MINIMUM,
    "reduce_max": Op.MAXIMUM, "reduce_and": Op.AND, "reduce_or": Op.OR,
}  # fmt: skip
_UNCHANGED = ("copy", "copy_p", "pvary", "pcast", "reshard", "sharding_constraint")


class _Elementwise:
    """The primitives that take several expressions, as methods of their names."""

    def __init__(self, trace: Trace, equation: Any) -> None:
        self._trace, self._emit, self._params = trace, trace.emit, equation.params
        self._source, self._type = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype

    def gt(self, x: int, y: int) -> int:
        return self._emit(Op.LESS, y, x)

    def ge(self, x: int, y: int) -> int:
        return self._emit(Op.LESS_EQUAL, y, x)

    def div(self, x: int, y: int) -> int:
        return self._emit(Op.DIVIDE if is_real(self._type) else Op.TRUNC_DIVIDE, x, y)

    def square(self, x: int) -> int:
        return self._emit(Op.MULTIPLY, x, x)

    def integer_pow(self, x: int) -> int:
        return self._emit(Op.POWER, x, self._trace.integer(self._params["y"]))

    def ceil(self, x: int) -> int:
        return self._emit(Op.NEGATE, self._emit(Op.FLOOR, self._emit(Op.NEGATE, x)))

    def abs(self, x: int) -> int:
        size = self._emit(Op.ABS, x)
        if not is_real(self._type) or self._trace.is_in_rule:
            return size
        zero = self._trace.real(0.0)  # JAX's slope there is 1.
        return self._emit(
            Op.WHERE, self._emit(Op.EQUAL, x, zero), self._emit(Op.ADD, x, zero), size
        )

    def round(self, x: int) -> int:
        size, half = self._emit(Op.ABS, x), self._trace.real(0.5)
        whole = self._emit(Op.FLOOR, size)
        rest = self._emit(Op.SUBTRACT, size, whole)
        goes_up = self.ge(rest, half)
        if self._params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN:
            is_odd = self.gt(self._emit(Op.TRUNC_REMAINDER, whole, self._trace.real(2.0)), half)
            goes_up = self._emit(Op.WHERE, is_odd, goes_up, self.gt(rest, half))
        return self._emit(Op.MULTIPLY, self.sign(x), self._emit(Op.ADD, whole, goes_up))

    def erfc(self, x: int) -> int:
        return self._emit(Op.SUBTRACT, self._trace.integer(1), self._emit(Op.ERF, x))

    def sign(self, x: int) -> int:
        zero = self._trace.integer(0)
        sign = self._emit(Op.SUBTRACT, self.gt(x, zero), self.gt(zero, x))
        return self._emit(Op.TO_REAL, sign) if is_real(self._type) else sign

    def is_finite(self, x: int) -> int:
        return self._emit(Op.LESS, self._emit(Op.ABS, x), self._trace.real(np.inf))

    def not_(self, x: int) -> int:
        if self._type == np.bool_:
            return self._emit(Op.EQUAL, x, self._trace.integer(0))
        return self._emit(Op.XOR, x, self._trace.integer(-1))

    def shift_right_logical(self, x: int, count: int) -> int:
        unsigned = np.dtype(f"u{self._type.itemsize}")
        return self._emit(Op.SHIFT_RIGHT, self._trace.wrapped(x, unsigned), count)

    def clamp(self, low: int, x: int, high: int) -> int:
        result = self._emit(Op.MINIMUM, self._emit(Op.MAXIMUM, x, low), high)
        return self._trace.flat_at(result, x, [low, high]) if is_real(self._type) else result

    def select_n(self, which: int, *cases: int) -> int:
        if len(cases) != 2:
            raise unsupported("select_n of other than two cases")
        return self._emit(Op.WHERE, which, cases[1], cases[0])

    def convert_element_type(self, x: int) -> int:
        if is_real(self._type):
            return x if is_real(self._source) else self._emit(Op.TO_REAL, x)
        if self._type == np.bool_:
            return self._emit(Op.NOT_EQUAL, x, self._trace.integer(0))
        if not is_real(self._source):
            return x
        low, high = (self._trace.integer(getattr(np.iinfo(self._type), n)) for n in ("min", "max"))
        return self.clamp(low, self._emit(Op.TO_INTEGER, x), high)


def translate(trace: Trace, equation: Any, operands: Sequence[Any]) -> Any:
    """The one result of an equation, of which some operand is traced."""
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    first = operands[0]
    if name in _UNCHANGED:
        return first
    if name == "dynamic_slice":
        starts = [int(trace.unroll(x)) for x in operands[1:]]
        return _sliced(trace, first, dict(enumerate(starts)), params["slice_sizes"])
    if name == "gather":
        return _gathered(trace, first, trace.unroll(operands[1]), equation)
    if name == "slice" and isinstance(first, Part) and params["strides"] is None:
        starts = [trace.integer(x) for x in params["start_indices"]]
        return _sliced(trace, first, dict(enumerate(starts)), result.shape)
    keeps_order = name in ("squeeze", "broadcast_in_dim") or (
        name == "reshape" and params["dimensions"] is None
    )
    if keeps_order and result.size == equation.invars[0].aval.size:
        return _reshaped(trace, first, result.shape)

    places = [trace.unroll(x) for x in operands]
    if name in _STRUCTURAL:
        return Unrolled(np.asarray(_STRUCTURAL[name](places, params, result.shape)))
    if name in _REDUCTIONS:
        return _reduced(trace, _REDUCTIONS[name], places[0], params["axes"], result)
    if name == "dot_general" and all(x.ndim == 1 for x in places) and not result.shape:
        products = _mapped(functools.partial(trace.emit, Op.MULTIPLY), places)
        return _reduced(trace, Op.ADD, products, (0,), result)
    rule: Any = getattr(_Elementwise(trace, equation), "not_" if name == "not" else name, None)
    if name in _DIRECT:
        rule = functools.partial(trace.emit, _DIRECT[name])
    if rule is None:
        raise unsupported(name)
    if name == "select_n":
        return Unrolled(_mapped(rule, places))
    return Unrolled(_mapped(lambda *x: trace.wrapped(rule(*x), result.dtype), places))


def _mapped(function: Callable[..., int], places: Sequence[Any]) -> Any:
    pairs = np.broadcast(*places)
    return np.array([function(*map(int, x)) for x in pairs], np.int64).reshape(pairs.shape)


def _broadcast(places: Sequence[Any], params: Any, shape: tuple[int, ...]) -> Any:
    sizes = dict(zip(params["broadcast_dimensions"], places[0].shape, strict=True))
    return np.broadcast_to(places[0].reshape([sizes.get(x, 1) for x in range(len(shape))]), shape)


def _slice(places: Sequence[Any], params: Any, shape: tuple[int, ...]) -> Any:
    steps = params["strides"] or [1] * len(shape)
    return places[0][tuple(map(slice, params["start_indices"], params["limit_indices"], steps))]


_STRUCTURAL: dict[str, Callable[..., Any]] = {
    "broadcast_in_dim": _broadcast,
    "slice": _slice,
    "concatenate": lambda places, params, _: np.concatenate(places, params["dimension"]),
    "stack": lambda places, params, _: np.stack(places, params["axis"]),
}


def _reduced(
    trace: Trace, operation: int, places: Any, axes: Sequence[int], result: Any
) -> Unrolled:
    if places.size == 0:
        raise unsupported("a reduction of no elements")
    rows = np.moveaxis(places, axes, range(len(axes))).reshape(-1, result.size).T.tolist()
    combine = functools.partial(trace.emit, operation)
    totals = [trace.wrapped(functools.reduce(combine, row), result.dtype) for row in rows]
    return Unrolled(np.array(totals).reshape(result.shape))


def _reshaped(trace: Trace, value: Any, shape: tuple[int, ...]) -> Any:
    """A part stays one if only axes of size 1 come or go."""
    if isinstance(value, Part) and [n for n in value.shape if n != 1] == [
        n for n in shape if n != 1
    ]:
        for axis, size in enumerate(value.shape):
            if size == 1 and value.axes[axis] is not None:
                value = value.at(axis, trace.integer(0))
        longer = iter([axis for axis in value.axes if axis is not None])
        return Part(
            value.table, value.indices, (*[None if n == 1 else next(longer) for n in shape],)
        )
    return Unrolled(trace.unroll(value).reshape(shape))


def _sliced(trace: Trace, value: Any, starts: dict[int, int], sizes: Sequence[int]) -> Part:
    if isinstance(value, Unrolled):
        raise unsupported("an index into a computed vector")
    part = Part.of(value)
    for axis, (size, whole) in enumerate(zip(sizes, part.shape, strict=True)):
        if size == 1 and part.axes[axis] is not None:
            start = starts[axis] if axis in starts else trace.integer(0)
            part = part.at(axis, _as_index(trace, start, whole))
        elif size != whole:
            raise unsupported(f"a slice of {size} among {whole} elements")
    return part


def _as_index(trace: Trace, start: int, size: int) -> int:
    """JAX has counted a negative index from the end already, which INDEX must not do again."""

    def unwrapped(place: int) -> list[int]:
        expression = trace.expression(place)
        return trace.expression(expression[1]) if expression[0] == Op.WRAP else expression

    operation, condition, if_negative, x = unwrapped(start)
    if operation == Op.WHERE:
        test, shifted = trace.expression(condition), unwrapped(if_negative)
        if (test[:2], shifted[:2]) == ([Op.LESS, x], [Op.ADD, x]):
            numbers = [trace.expression(place)[:2] for place in (test[2], shifted[2])]
            if numbers == [[Op.INTEGER, 0], [Op.INTEGER, size]]:
                return x
    is_negative = trace.emit(Op.LESS, start, trace.integer(0))
    return trace.emit(Op.WHERE, is_negative, trace.integer(size), start)


def _gathered(trace: Trace, table: Any, indices: Any, equation: Any) -> Any:
    params, result = equation.params, equation.outvars[0].aval
    numbers, sizes, shape = (
        params["dimension_numbers"],
        params["slice_sizes"],
        equation.invars[0].aval.shape,
    )
    if numbers.operand_batching_dims or indices.size != indices.shape[-1]:
        raise unsupported("gather with several indices")
    starts = dict(zip(numbers.start_index_map, indices.ravel().tolist(), strict=True))
    is_outside = trace.integer(0)
    if params["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        for axis, start in starts.items():
            low = trace.emit(Op.MAXIMUM, start, trace.integer(0))
            starts[axis] = trace.emit(Op.MINIMUM, low, trace.integer(shape[axis] - sizes[axis]))
            is_outside = trace.emit(
                Op.OR, is_outside, trace.emit(Op.NOT_EQUAL, starts[axis], start)
            )
    value = _reshaped(trace, _sliced(trace, table, starts, sizes), result.shape)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return value
    fill = trace.unroll(np.asarray(params["fill_value"], result.dtype))
    choose = functools.partial(trace.emit, Op.WHERE, is_outside)
    return Unrolled(_mapped(choose, [fill, trace.unroll(value)]))
