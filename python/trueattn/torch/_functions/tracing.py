"""From score and mask functions to the arguments of a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trueattn._expressions import INTEGERS, check_callable, unsupported
from trueattn._operands import TABLES, Inputs, Op
from trueattn.torch import _private
from trueattn.torch._conventions import score_dtype
from trueattn.torch._functions import operations
from trueattn.torch._functions.scalars import Scalar, Trace, Traced, lift
from trueattn.torch._functions.signatures import QUERIES, signature_of
from trueattn.torch._runtime import is_dtensor, readable, to_device

ScoreMod: TypeAlias = Callable[[Any, Any, Any, Any, Any], Any]
MaskMod: TypeAlias = Callable[[Any, Any, Any, Any], Any]

_FIRST_TABLE = Inputs._fields.index(TABLES[0])
_MOST_TRACES = 256
_traces: dict[tuple[Any, ...], tuple[Any, Any]] = {}


class _DataWatch(TorchFunctionMode):
    """Notices an operation on captured tensors alone, after which a trace may hold their data."""

    has_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operations.find_trace((*args, *kwargs.values())) is None:
            name = getattr(func, "__name__", "")
            name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            self.has_read |= name not in QUERIES
        return func(*args, **kwargs)


class _TracedFirst(TorchFunctionMode):
    """Neither `torch.compile` nor a mode such as torchax's looks for stand-ins among indices."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operations.find_trace(args) is not None:
            return operations.apply(func, args, kwargs)
        return func(*args, **(kwargs or {}))


@_private.runs_while_compiling
def _mend_compiler() -> None:
    _private.compile_operators_of(Traced, unsupported)


def with_functions(
    given: Inputs[Any], numbers: tuple[Any, ...], score_mod: Any, mask_mod: Any
) -> tuple[Inputs[Any], tuple[Any, ...]]:
    """Extends the arguments of `read_inputs` and of `read_scalars`."""
    q = given.q
    if (score_mod is None and mask_mod is None) or not isinstance(q, Tensor):
        return given, numbers
    lists, tables = _recall(score_dtype(q), q.device, score_mod, mask_mod)
    if tables[0] or tables[1] or tables[2]:
        joined = [_joined(q, sort, x) if x else None for sort, x in enumerate(tables)]
        given = Inputs(*given[:_FIRST_TABLE], *joined, *given[_FIRST_TABLE + len(TABLES) :])
    return given, numbers + lists


def _recall(*arguments: Any) -> tuple[tuple[Any, ...], Sequence[Sequence[Tensor]]]:
    """The expressions and the constants of `_trace(*arguments)`, and its tables."""
    signature = None if torch.compiler.is_compiling() else signature_of(*arguments)
    if signature is None:
        trace = _trace(*arguments)
        return (tuple(trace.words), tuple(trace.constants)), trace.tables
    key, tensors = signature
    if (known := _traces.get(key)) is not None:
        return known[0], [slots and [tensors[at] for at in slots] for slots in known[1]]
    with _DataWatch() as watch:
        watch.has_read = not _private.has_function_mode()  # Something has switched modes off.
        trace = _trace(*arguments)
    lists = (tuple(trace.words), tuple(trace.constants))
    places = {id(tensor): at for at, tensor in enumerate(tensors)}
    slots = [[places.get(id(table)) for table in tables] for tables in trace.tables]
    if not watch.has_read and all(None not in x for x in slots):
        if len(_traces) >= _MOST_TRACES:
            _traces.clear()
        _traces[key] = (lists, slots)
    return lists, trace.tables


def trace_mask(mask_mod: Any, device: Any) -> Trace:
    check_callable("mask_mod", mask_mod)
    return _trace(torch.float32, torch.empty(0, device=device).device, None, mask_mod)


def _trace(real: torch.dtype, device: torch.device, score_mod: Any, mask_mod: Any) -> Trace:
    trace = Trace(real, device)
    codes = (Op.BATCH, Op.HEAD, Op.QUERY, Op.KEY)
    indices = [Scalar(trace, trace.emit(code), torch.int64) for code in codes]
    if score_mod is not None:
        score = Scalar(trace, trace.emit(Op.SCORE), trace.real_type)
        trace.emit(Op.RETURN_SCORE, call_function("score_mod", score_mod, [score, *indices]).place)
    if mask_mod is not None:
        mask = call_function("mask_mod", mask_mod, indices)
        if mask.dtype is not torch.bool:
            raise TypeError(f"mask_mod returns {mask.dtype or int}; expected torch.bool")
        trace.emit(Op.RETURN_MASK, mask.place)
    return trace


def _call_in_mode(function: Any, arguments: Sequence[Scalar]) -> Any:
    with _TracedFirst():
        return function(*arguments)


def call_function(name: str, function: Any, arguments: Sequence[Scalar]) -> Scalar:
    check_callable(name, function)
    if torch.compiler.is_dynamo_compiling():
        _mend_compiler()
        result = _private.with_side_effects(_call_in_mode, function, arguments)
    elif _private.has_function_mode():
        result = _call_in_mode(function, arguments)
    else:
        result = function(*arguments)
    return lift(arguments[0].trace, result)


def _joined(q: Tensor, sort: int, tensors: Sequence[Any]) -> Tensor:
    name, parts = "a captured tensor", []
    for tensor in tensors:
        if is_dtensor(tensor):
            if not is_dtensor(q):
                raise TypeError(f"{name} is a DTensor; expected a plain tensor, as q is")
            tensor = tensor.full_tensor()
        if tensor.device != q.device:
            if tensor.ndim:
                raise ValueError(f"{name} is on {tensor.device}; expected q's {q.device}")
            tensor = to_device(name, tensor, q.device)
        if sort == INTEGERS and tensor.dtype not in (torch.int32, torch.int64):
            tensor = readable(name, tensor).long()
        if len(tensors) > 1 or not tensor.is_contiguous():
            readable(name, tensor)
        parts.append(tensor if tensor.ndim == 1 else tensor.reshape(-1))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def entry_numbers(batch: Sequence[int], device: torch.device) -> Tensor:
    """What `b` is for each entry, before the batch is mapped or split."""
    return torch.arange(math.prod(batch), device=device).view(tuple(batch))
