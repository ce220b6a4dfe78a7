"""PyTorch's operations on what is traced, by name. Each takes the trace, then the arguments."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trueattn._expressions import unsupported
from trueattn._operands import Op
from trueattn.torch._functions import scalars
from trueattn.torch._functions.scalars import Scalar, Trace, Traced, binary, cast, lift, unary
from trueattn.torch._functions.vectors import Vector, elements, elementwise, indexed, is_vector

Rule = Callable[..., Any]


def _binary(operation: int, *, swapped: bool = False) -> Rule:
    def of_scalars(x: Scalar, y: Scalar) -> Scalar:
        return binary(operation, y, x) if swapped else binary(operation, x, y)

    def rule(trace: Trace, input: Any, other: Any) -> Any:
        return elementwise(trace, of_scalars, input, other)

    return rule


def _each(function: Callable[..., Scalar]) -> Rule:
    """Numbers in `function` stand for Scalars, with their operators."""
    return lambda trace, input, *others: elementwise(trace, function, input, *others)


def _unary(operation: int) -> Rule:
    return _each(lambda x: unary(operation, x))


def _logic(operation: int) -> Rule:
    return _each(lambda x, y: binary(operation, cast(x, torch.bool), cast(y, torch.bool)))


def _cast(dtype: torch.dtype) -> Rule:
    return _each(lambda x: cast(x, dtype))


def _scaled(operation: int) -> Rule:
    plain, multiply = _binary(operation), _binary(Op.MULTIPLY)

    def rule(trace: Trace, input: Any, other: Any, *, alpha: Any = None) -> Any:
        return plain(trace, input, other if alpha is None else multiply(trace, other, alpha))

    return rule


def _divide(trace: Trace, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    modes = {None: Op.DIVIDE, "floor": Op.FLOOR_DIVIDE, "trunc": Op.TRUNC_DIVIDE}
    return _binary(modes[rounding_mode])(trace, input, other)


def _power(trace: Trace, input: Any, exponent: Any) -> Any:
    return _binary(Op.POWER)(trace, input, exponent)


def _invert(x: Any) -> Any:
    return x == 0 if x.dtype is torch.bool else x ^ -1


def _where(trace: Trace, condition: Any, input: Any, other: Any) -> Any:
    return elementwise(trace, scalars.where, condition, input, other)


def _limit(operation: int) -> Rule:
    def of_scalars(x: Any, bound: Any) -> Scalar:
        if scalars.promoted(x, bound) is not x.trace.real_type:
            return binary(operation, x, bound)
        # At the bound itself, all of the gradient goes to x.
        return scalars.where(x < bound if operation == Op.MAXIMUM else x > bound, bound, x)

    return _each(of_scalars)


def _clamp(trace: Trace, input: Any, min: Any = None, max: Any = None) -> Any:
    input = input if min is None else _limit(Op.MAXIMUM)(trace, input, min)
    return input if max is None else _limit(Op.MINIMUM)(trace, input, max)


def _activation(function: Callable[[Any], Any]) -> Rule:
    def rule(trace: Trace, input: Any, inplace: bool = False) -> Any:
        if inplace:
            raise unsupported("inplace=True")
        return function(input)

    return rule


def _gelu(trace: Trace, input: Any, approximate: str = "none") -> Any:
    if approximate == "none":
        return 0.5 * input * (1 + (input * math.sqrt(0.5)).erf())
    return 0.5 * input * (1 + (math.sqrt(2 / math.pi) * (input + 0.044715 * input**3)).tanh())


def _softplus(trace: Trace, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return _where(trace, input * beta > threshold, input, (input * beta).exp().log1p() / beta)


def _dtype_of(target: Any) -> Any:
    """What an argument of `to` says about the type, if anything."""
    if isinstance(target, (Tensor, Traced)):
        return target.dtype or torch.int64  # type: ignore[union-attr]
    if target is None or isinstance(target, (torch.dtype, torch.device, bool, int)):
        return target if isinstance(target, torch.dtype) else None
    if target is int or target is float or target is bool:
        return torch.int64 if target is int else torch.float64 if target is float else torch.bool
    if isinstance(target, str) and "Tensor" not in target:  # A device.
        return None
    raise unsupported(f"a cast to {target}")


def _to(trace: Trace, input: Any, *targets: Any, **options: Any) -> Any:
    for target in (*targets, *[x for name, x in options.items() if name != "memory_format"]):
        dtype = _dtype_of(target)
        input = input if dtype is None else _cast(dtype)(trace, input)
    return input


def _full_like(trace: Trace, input: Any, fill_value: Any, *, dtype: Any = None, **_: Any) -> Any:
    def fill(x: Scalar) -> Scalar:
        return cast(lift(trace, fill_value), _dtype_of(x if dtype is None else dtype))

    return _each(fill)(trace, input)


def _masked_fill(trace: Trace, input: Any, mask: Any, value: Any) -> Any:
    return _where(trace, mask, _to(trace, value, input), input)


def _new_full(trace: Trace, input: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if len(size):
        raise unsupported(f"a new tensor of shape {tuple(size)}")
    return _full_like(trace, input, fill_value, **options)


def _filled(rule: Rule, value: int) -> Rule:
    """`torch.compile` cannot follow a method into a `functools.partial`."""
    return lambda *arguments, **options: rule(*arguments, fill_value=value, **options)


def _unsqueeze(trace: Trace, input: Any, dim: int) -> Any:
    return Vector(trace, [lift(trace, input)])


def _reduction(operation: int, empty: Any, dtype: torch.dtype | None = None) -> Rule:
    """Integers and bools are first made `dtype`."""

    def rule(trace: Trace, input: Any, dim: Any = None, keepdim: bool = False) -> Any:
        items = elements(trace, input) or [lift(trace, empty)]
        if dtype is not None:
            keeps_reals = dtype is torch.int64
            items = [
                x if keeps_reals and x.dtype is trace.real_type else cast(x, dtype) for x in items
            ]
        total = functools.reduce(functools.partial(binary, operation), items)
        return Vector(trace, [total]) if keepdim and is_vector(input) else total

    return rule


_sum = _reduction(Op.ADD, 0, torch.int64)


def _extreme(operation: int) -> Rule:
    def rule(trace: Trace, input: Any, other: Any = None) -> Any:
        if type(other) is int:
            raise unsupported("min or max with a dimension")
        if other is None:
            return _reduction(operation, None)(trace, input)
        return _binary(operation)(trace, input, other)

    return rule


def _getitem(trace: Trace, tensor: Tensor, key: Any) -> Any:
    return indexed(trace, tensor, [None] * tensor.ndim, key)


_OPERATORS = {
    "add": Op.ADD, "sub": Op.SUBTRACT, "mul": Op.MULTIPLY, "truediv": Op.DIVIDE,
    "floordiv": Op.FLOOR_DIVIDE, "mod": Op.FLOOR_REMAINDER, "pow": Op.POWER, "and": Op.AND,
    "or": Op.OR, "xor": Op.XOR, "lshift": Op.SHIFT_LEFT, "rshift": Op.SHIFT_RIGHT,
}  # fmt: skip
# With whether the operands change places.
_DUNDERS = {
    **{f"__{name}__": (code, False) for name, code in _OPERATORS.items()},
    **{f"__r{name}__": (code, True) for name, code in _OPERATORS.items()},
    "__lt__": (Op.LESS, False), "__le__": (Op.LESS_EQUAL, False), "__eq__": (Op.EQUAL, False),
    "__gt__": (Op.LESS, True), "__ge__": (Op.LESS_EQUAL, True), "__ne__": (Op.NOT_EQUAL, False),
}  # fmt: skip
_NAMED: dict[str, Rule] = {
    "add": _scaled(Op.ADD),
    "sub subtract": _scaled(Op.SUBTRACT),
    "mul multiply": _binary(Op.MULTIPLY),
    "div divide true_divide": _divide,
    "floor_divide": _binary(Op.FLOOR_DIVIDE),
    "remainder": _binary(Op.FLOOR_REMAINDER),
    "fmod": _binary(Op.TRUNC_REMAINDER),
    "pow": _power,
    "minimum": _binary(Op.MINIMUM),
    "maximum": _binary(Op.MAXIMUM),
    "min": _extreme(Op.MINIMUM),
    "max": _extreme(Op.MAXIMUM),
    "lt less": _binary(Op.LESS),
    "le less_equal": _binary(Op.LESS_EQUAL),
    "gt greater": _binary(Op.LESS, swapped=True),
    "ge greater_equal": _binary(Op.LESS_EQUAL, swapped=True),
    "eq": _binary(Op.EQUAL),
    "ne not_equal": _binary(Op.NOT_EQUAL),
    "bitwise_and": _binary(Op.AND),
    "bitwise_or": _binary(Op.OR),
    "bitwise_xor": _binary(Op.XOR),
    "bitwise_left_shift": _binary(Op.SHIFT_LEFT),
    "bitwise_right_shift": _binary(Op.SHIFT_RIGHT),
    "bitwise_not __invert__": _each(_invert),
    "logical_and": _logic(Op.AND),
    "logical_or": _logic(Op.OR),
    "logical_xor": _logic(Op.XOR),
    "logical_not": _each(lambda x: x == 0),
    "neg negative __neg__": _unary(Op.NEGATE),
    "abs absolute __abs__": _unary(Op.ABS),
    "floor": _unary(Op.FLOOR),
    "ceil": _each(lambda x: -(-x).floor()),
    "trunc": _each(lambda x: x.div(1, rounding_mode="trunc")),
    "sign": _each(lambda x: cast((x > 0).long() - (x < 0).long(), x.dtype)),
    "detach": _unary(Op.STOP_GRADIENT),
    "clone contiguous __pos__": lambda trace, input: input,
    "square": _each(lambda x: x * x),
    "reciprocal": _each(lambda x: 1 / x),
    **{
        name: _unary(getattr(Op, name.upper()))
        for name in "exp exp2 expm1 log log2 log1p sqrt rsqrt tanh sigmoid erf sin cos".split()  # noqa: SIM905
    },
    "special_expit": _unary(Op.SIGMOID),
    "relu": _activation(lambda x: _where(x.trace, x <= 0, 0, x)),
    "gelu": _gelu,
    "silu": _activation(lambda x: x * x.sigmoid()),
    "softplus": _softplus,
    "where": lambda trace, input, condition, other: _where(trace, condition, input, other),
    "masked_fill": _masked_fill,
    "clamp clip": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda trace, input, max: _clamp(trace, input, None, max),
    "to type type_as": _to,
    "float double half bfloat16": _cast(torch.float32),
    "long": _cast(torch.int64),
    "int": _cast(torch.int32),
    "short": _cast(torch.int16),
    "bool": _cast(torch.bool),
    "full_like": _full_like,
    "zeros_like": _filled(_full_like, 0),
    "ones_like": _filled(_full_like, 1),
    "new_full": _new_full,
    "new_zeros": _filled(_new_full, 0),
    "new_ones": _filled(_new_full, 1),
    "unsqueeze": _unsqueeze,
    "sum": _sum,
    "any": _reduction(Op.OR, False, torch.bool),
    "all": _reduction(Op.AND, True, torch.bool),
    "amin": _reduction(Op.MINIMUM, None),
    "amax": _reduction(Op.MAXIMUM, None),
    "dot matmul __matmul__": lambda trace, x, y: _sum(trace, _binary(Op.MULTIPLY)(trace, x, y)),
}
_METHODS = {name: rule for names, rule in _NAMED.items() for name in names.split()}
_RULES = {
    **_METHODS,
    **{name: _binary(code, swapped=swapped) for name, (code, swapped) in _DUNDERS.items()},
    "__div__": _divide,
    "__getitem__": _getitem,
}
NAMES = frozenset(_METHODS)


def find_trace(arguments: Any) -> Trace | None:
    for argument in arguments:
        if isinstance(argument, Traced):
            return argument.trace
        if type(argument) is tuple and (trace := find_trace(argument)) is not None:
            return trace
    return None


def apply(function: Any, arguments: Any, keywords: Any) -> Any:
    """A function of PyTorch, of which some argument is traced."""
    name, keywords = function.__name__, keywords or {}
    trace = find_trace(arguments) or find_trace(keywords.values())
    # The name alone does not tell what another library's operator does.
    is_foreign = str(getattr(function, "__module__", "")).startswith("torch._ops")
    rule: Any = _where if function is torch.where else _RULES.get(name)
    if rule is None or trace is None or is_foreign:
        raise unsupported(str(function) if is_foreign else name)
    trace.nodes_when_asked = None
    return rule(trace, *arguments, **keywords)


def _operator(operation: int, swapped: bool) -> Rule:
    general = _binary(operation, swapped=swapped)

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        if type(self) is Scalar and (kind is Scalar or kind is int or kind is float):
            other = lift(self.trace, other)
            return binary(operation, other, self) if swapped else binary(operation, self, other)
        return general(self.trace, self, other)

    return method


def _method(rule: Rule) -> Rule:
    return lambda self, *arguments, **keywords: rule(self.trace, self, *arguments, **keywords)


def _refuse(self: Traced, name: str) -> Any:
    if hasattr(Tensor, name) and not name.startswith("_") and name not in ("dtype", "trace"):
        raise unsupported(name)
    raise AttributeError(name)


def _torch_function(
    cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    return apply(function, args, kwargs)


for _name, _function in {
    **{name: _method(rule) for name, rule in _METHODS.items()},
    **{name: _operator(*entry) for name, entry in _DUNDERS.items()},
    # Python would fall back on the plain operators, but PyTorch 2.10's compiler does not.
    **{f"__i{name}__": _operator(code, False) for name, code in _OPERATORS.items()},
    "__getattr__": _refuse,
    "__torch_function__": classmethod(_torch_function),
}.items():
    setattr(Traced, _name, _function)
