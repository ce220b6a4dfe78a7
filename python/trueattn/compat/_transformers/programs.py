"""A mask function, recorded once for all layers as steps over copies of its tensors.

Unlike a closure, this can move to another device and be an input of a compiled layer.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_static_value

from trueattn._expressions import INTEGERS
from trueattn._operands import Op
from trueattn.torch import _private
from trueattn.torch._functions.scalars import Scalar, Trace
from trueattn.torch._functions.tracing import MaskMod, call_function
from trueattn.torch._runtime import exports_to_onnx

# An operation and three operands, as in the core's expressions, but a load names its table by
# number. The first four steps are the function's arguments, and the last is its result.
Step: TypeAlias = tuple[int, int, int, int]
Steps: TypeAlias = tuple[Step, ...]

BATCH, HEAD, QUERY, KEY = range(4)
_ARGUMENTS = (Op.BATCH, Op.HEAD, Op.QUERY, Op.KEY)
# Replayed beside a position bias, so many stay within the core's limit.
_MAX_STEPS = 200
_COMPILER_CAN_RECORD = torch.__version__ >= "2.16"

_LOGIC: dict[int, Callable[..., Any]] = {
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
}
_BINARY: dict[int, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.FLOOR_DIVIDE: operator.floordiv,
    Op.FLOOR_REMAINDER: operator.mod,
    Op.TRUNC_DIVIDE: lambda x, y: x.div(y, rounding_mode="trunc"),
    Op.TRUNC_REMAINDER: lambda x, y: x.fmod(y),
    Op.POWER: operator.pow,
    Op.MINIMUM: lambda x, y: x.minimum(y),
    Op.MAXIMUM: lambda x, y: x.maximum(y),
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.EQUAL: operator.eq,
    Op.NOT_EQUAL: operator.ne,
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
}
_UNARY: dict[int, Callable[..., Any]] = {Op.NEGATE: operator.neg, Op.ABS: abs}
_LOADS = (Op.LOAD_INTEGER, Op.LOAD_BOOL)
# No floats: the kernels would round them otherwise than eager attention, and see other keys.
_OPERATIONS = {
    *_ARGUMENTS, *_LOGIC, *_BINARY, *_UNARY, *_LOADS,
    Op.INTEGER, Op.WRAP, Op.WHERE, Op.INDEX, Op.RETURN_MASK,
}  # fmt: skip


def may_pass_functions() -> bool:
    """ONNX has no functions, and any export may be bound for it."""
    if torch.compiler.is_exporting():
        return False
    return torch.compiler.is_dynamo_compiling() or not (
        _private.is_jit_tracing() or exports_to_onnx()
    )


class _Recording(Trace):
    """Equal steps share a place, and no step holds a size, which a compiler may make symbolic."""

    def __init__(self, device: torch.device, is_stock: bool) -> None:
        super().__init__(torch.float32, device)
        self.places: dict[Step, int] = {}
        self.captured: list[Tensor] = []
        self.is_stock, self.is_exact = is_stock, True

    def emit(self, operation: int, x: int = 0, y: int = 0, z: int = 0) -> int:
        if operation == Op.INTEGER and torch.compiler.is_compiling() and not has_static_value(x):
            # transformers' own numbers, such as a window, stay the same from call to call.
            if not self.is_stock:
                return self.load(INTEGERS, torch.full((), x, device=self.device), -1)
            x = operator.index(x)
        if operation not in _OPERATIONS:
            self.is_exact = False
        step = (operation, x, y, z)
        if step not in self.places:
            self.places[step] = len(self.places)
        return self.places[step]

    def index(self, x: int, size: int, outer: int) -> int:
        return self.emit(Op.INDEX, x, 0, outer)

    def load(self, sort: int, array: Any, index: int) -> int:
        for number, other in enumerate(self.captured):
            if other is array:
                return self.emit(Op.LOAD_REAL + sort, index, number)
        self.captured.append(array)
        return self.emit(Op.LOAD_REAL + sort, index, len(self.captured) - 1)


def record(
    function: MaskMod, device: torch.device, is_stock: bool
) -> tuple[Steps, list[Tensor]] | None:
    """The steps and the tensors that they index. None if PyTorch has to evaluate the function."""
    if torch.compiler.is_dynamo_compiling() and not _COMPILER_CAN_RECORD:
        return None
    trace = _Recording(device, is_stock)
    arguments = [Scalar(trace, trace.emit(code), torch.int64) for code in _ARGUMENTS]
    try:
        result = call_function("mask_function", function, arguments)
    except Exception:  # A fault of the function's own shows again when it is evaluated.
        return None
    trace.emit(Op.RETURN_MASK, result.place)
    if not trace.is_exact or result.dtype is not torch.bool or len(trace.places) > _MAX_STEPS:
        return None
    return tuple(trace.places), trace.captured


def replay(steps: Steps, tables: Sequence[Tensor], b: Any, i: Any, j: Any) -> Any:
    """The function's result, on the stand-ins of a trace or on tensors that broadcast.

    As in transformers, the head is always 0.
    """
    values = [b, i.new_zeros(()), i, j]
    for operation, x, y, z in steps[len(_ARGUMENTS) : -1]:
        if operation == Op.INTEGER:
            value = i.new_full((), x, dtype=torch.bool if x in (0, 1) else torch.int64)
        elif operation in _LOGIC:
            value = _LOGIC[operation](values[x], values[y])
        elif operation in _BINARY:
            value = _BINARY[operation](values[x].long(), values[y].long())
        elif operation in _UNARY:
            value = _UNARY[operation](values[x].long())
        elif operation == Op.WHERE:
            value = torch.where(values[x].bool(), values[y], values[z])
        elif operation == Op.WRAP:  # To y bits, which are signed if z.
            half = z << (y - 1)
            value = ((values[x].long() + half) & ((1 << y) - 1)) - half
        elif operation == Op.INDEX:
            value = (*(values[z] if z >= 0 else ()), values[x].long())
        else:
            value = tables[y][values[x]] if x >= 0 else tables[y].reshape(())
            value = value if operation == Op.LOAD_BOOL else value.long()
        values.append(value)
    return values[steps[-1][1]].bool()
