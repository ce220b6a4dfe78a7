"""The stand-in for one number, and PyTorch's rules for its type."""

import numbers
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from trueattn._arguments import is_integer, is_symbolic, plain_number
from trueattn._expressions import BOOLS, INTEGERS, REALS, Recorder, unsupported
from trueattn._operands import Op
from trueattn.torch import _private

# The bits of the integers that wrap around early, and whether they are signed.
_NARROW = {
    torch.int32: (32, 1), torch.int16: (16, 1), torch.int8: (8, 1),
    torch.uint32: (32, 0), torch.uint16: (16, 0), torch.uint8: (8, 0),
}  # fmt: skip
# What these do to two bools.
_AS_LOGIC = {Op.ADD: Op.OR, Op.MULTIPLY: Op.AND, Op.MINIMUM: Op.AND, Op.MAXIMUM: Op.OR}


class Trace(Recorder):
    def __init__(self, real: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.real_type, self.device = real, device
        self.has_gradients = torch.is_grad_enabled()
        self.nodes_when_asked: int | None = None

    def emit(self, operation: int, x: int = 0, y: int = 0, z: int = 0) -> int:
        if self.has_gradients and not torch.is_grad_enabled():
            raise unsupported("torch.no_grad or an autograd.Function")
        self.nodes_when_asked = None
        return super().emit(operation, x, y, z)


class Traced:
    """What depends on a function's arguments. `operations` gives it the methods of a tensor."""

    __slots__ = ("trace",)
    __array_ufunc__ = None
    trace: Trace

    @property
    def device(self) -> torch.device:
        return self.trace.device

    def _refuse_reading(self) -> NoReturn:
        raise TypeError(
            "an argument of score_mod or mask_mod is used as a Python value, as by `if`, `and`,"
            " `max` or `math`; expected PyTorch's operations, such as torch.where and &"
        )

    __bool__ = __float__ = __int__ = __index__ = __hash__ = _refuse_reading

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """An autograd.Function would drop its backward unseen, but it asks if this is a tensor.

        It does so before and after it makes its node, and never hands the call to `operations`.
        """
        trace = getattr(self, "trace", None)  # The compiler asks of objects that it left empty.
        if trace is not None and trace.has_gradients and not torch.compiler.is_dynamo_compiling():
            asker = sys._getframe(1).f_globals.get("__package__")
            if asker != __package__:
                if trace.nodes_when_asked not in (None, _private.autograd_nodes_made()):
                    raise unsupported("an autograd.Function")
                trace.nodes_when_asked = _private.autograd_nodes_made()
        return type(self)


class Scalar(Traced):
    """A `dtype` of None is a Python int's, which yields to any integer type."""

    __slots__ = ("dtype", "place")
    shape, ndim = torch.Size(), 0

    def __init__(self, trace: Trace, place: int, dtype: Any) -> None:
        self.trace, self.place, self.dtype = trace, place, dtype


def lift(trace: Trace, x: Any) -> Scalar:
    kind = type(x)
    if kind is Scalar:
        if x.trace is not trace:
            raise ValueError("a function uses an argument of an earlier call; expected its own")
        return x  # type: ignore[no-any-return]
    if kind is int:
        return Scalar(trace, trace.integer(x), None)
    if kind is float:
        return Scalar(trace, trace.real(x), trace.real_type)
    if isinstance(x, Tensor) and x.numel() == 1:
        return load(trace, x, -1)
    x = plain_number(x)
    if type(x) is bool or type(x).__name__ == "SymBool":
        return Scalar(trace, trace.integer(int(x)), torch.bool)
    if is_integer(x) or type(x).__name__ == "SymInt":
        return Scalar(trace, trace.integer(x), None)
    if isinstance(x, numbers.Real) or is_symbolic(x):
        return lift(trace, float(x))
    what = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else f"type {type(x).__name__}"
    raise TypeError(f"a value in score_mod or mask_mod has {what}; expected one number")


def load(trace: Trace, tensor: Tensor, index: int) -> Scalar:
    dtype = tensor.dtype
    if dtype.is_floating_point:
        return Scalar(trace, trace.load(REALS, tensor, index), trace.real_type)
    _check_type(dtype)
    sort = BOOLS if dtype == torch.bool else INTEGERS
    return Scalar(trace, trace.load(sort, tensor, index), dtype)


def _check_type(dtype: torch.dtype) -> None:
    if not (dtype == torch.int64 or dtype == torch.bool or dtype in _NARROW):
        raise TypeError(f"a function uses {dtype}; expected floats, bools, or integers up to int64")


def _wrapped(trace: Trace, place: int, dtype: Any) -> Scalar:
    if dtype in _NARROW:
        bits, is_signed = _NARROW[dtype]
        place = trace.emit(Op.WRAP, place, bits, is_signed)
    return Scalar(trace, place, dtype)


def promoted(x: Scalar, y: Scalar) -> Any:
    a, b, real = x.dtype, y.dtype, x.trace.real_type
    if a is real or b is real:
        return real
    if a is None or b is None:
        other = b if a is None else a
        return torch.int64 if other is None or other is torch.bool else other
    return a if a is b else torch.promote_types(a, b)


def _beside(x: Scalar, other: Scalar) -> Scalar:
    """A Python int first takes the other operand's type."""
    return (
        _wrapped(x.trace, x.place, other.dtype) if x.dtype is None and other.dtype in _NARROW else x
    )


def binary(operation: int, x: Scalar, y: Scalar) -> Scalar:
    trace = x.trace
    if operation != Op.DIVIDE:
        x, y = _beside(x, y), _beside(y, x)
    if Op.LESS <= operation <= Op.NOT_EQUAL:
        return Scalar(trace, trace.emit(operation, x.place, y.place), torch.bool)
    dtype = trace.real_type if operation == Op.DIVIDE else promoted(x, y)
    if dtype is trace.real_type:
        if operation >= Op.AND:
            raise TypeError("a function applies a bit operation to a float; expected integers")
    elif dtype is torch.bool:
        operation = _AS_LOGIC.get(operation, operation)
        if not Op.AND <= operation <= Op.XOR:
            raise TypeError("a function does arithmetic on two bools; expected a cast first")
    elif dtype is not torch.int64:
        return _wrapped(trace, trace.emit(operation, x.place, y.place), dtype)
    return Scalar(trace, trace.emit(operation, x.place, y.place), dtype)


def unary(operation: int, x: Scalar) -> Scalar:
    trace = x.trace
    dtype = trace.real_type if operation >= Op.TO_REAL else x.dtype
    if dtype is torch.bool and operation == Op.NEGATE:
        raise TypeError("a function negates a bool; expected ~")
    return _wrapped(trace, trace.emit(operation, x.place), dtype)


def cast(x: Scalar, dtype: torch.dtype) -> Scalar:
    """Every float type stands for that of the sums."""
    trace = x.trace
    is_real = x.dtype is trace.real_type
    if dtype.is_floating_point:
        return x if is_real else unary(Op.TO_REAL, x)
    _check_type(dtype)
    if dtype is x.dtype:
        return x
    if dtype is torch.bool:
        return binary(Op.NOT_EQUAL, x, lift(trace, 0))
    return _wrapped(trace, trace.emit(Op.TO_INTEGER, x.place) if is_real else x.place, dtype)


def where(condition: Scalar, x: Scalar, y: Scalar) -> Scalar:
    if condition.dtype is not torch.bool:
        raise TypeError(f"where's condition has type {condition.dtype}; expected torch.bool")
    trace, x, y = x.trace, _beside(x, y), _beside(y, x)
    return Scalar(trace, trace.emit(Op.WHERE, condition.place, x.place, y.place), promoted(x, y))
