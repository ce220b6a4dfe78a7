"""All that a plain function's result can depend on, as a key under which its trace is kept.

Whatever is not known to be harmless makes a function opaque, and that is traced on every call.
"""

import builtins
import dis
import functools
import math
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn._block_mask import BlockMask
from trueattn.torch._functions.operations import NAMES

_MOST_PARTS = 200
_PLAIN = {type(None), bool, int, str, torch.dtype, torch.device, range}
# The key has these of each tensor.
QUERIES = {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "__len__"}
_ATTRIBUTES = NAMES | QUERIES
_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_BUILTINS = "abs bool divmod enumerate float int len list max min pow range reversed sum tuple zip"
_PURE = {
    id(function): function
    for function in (
        *[getattr(builtins, name) for name in _BUILTINS.split()],
        *filter(callable, vars(math).values()),
        *[vars(module).get(x) for module in (torch, torch.nn.functional) for x in NAMES],
    )
}


class OpaqueError(Exception):
    pass


class _Read(NamedTuple):
    """A captured or global variable, and the attributes that are at once taken of it."""

    cell: int | None
    name: str
    attributes: list[str]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(1024)
def _reads_of(code: CodeType) -> list[_Read] | None:
    reads: list[_Read] = []
    chain: list[str] | None = None
    seen: set[str] = set()
    for step in _instructions(code):
        kind, name = step.opname, step.argval
        is_captured = kind.endswith("_DEREF") and name in code.co_freevars
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            seen.add(name)
            if chain is not None and not step.is_jump_target:
                chain.append(name)
                continue
            if name not in _ATTRIBUTES:
                return None
        elif kind == "LOAD_GLOBAL" or (is_captured and kind == "LOAD_DEREF"):
            seen.add(name)
            chain = []
            reads.append(_Read(code.co_freevars.index(name) if is_captured else None, name, chain))
            continue
        elif step.opcode in dis.hasname or kind in _WRITES or is_captured:
            return None
        chain = None
    # A later Python may reach a name by an instruction that is unknown here.
    if not seen.issuperset((*code.co_freevars, *code.co_names)):
        return None
    return [read for at, read in enumerate(reads) if read not in reads[:at]]


def _follow(value: Any, attributes: list[str]) -> Any:
    """Runs no property, which might have an effect."""
    for at, name in enumerate(attributes):
        if type(value) is ModuleType:
            value = value.__dict__[name]
        elif isinstance(value, Tensor) and _ATTRIBUTES.issuperset(attributes[at:]):
            break
        elif hasattr(type(value), name):
            raise OpaqueError
        elif isinstance(value, torch.nn.Module) or name in value.__dict__:
            value = getattr(value, name)
        else:
            raise OpaqueError
    return value


def _add_function(function: Any, parts: list[Any], tensors: list[Tensor]) -> None:
    code = function.__code__
    reads = _reads_of(code)
    if reads is None or function.__dict__:
        raise OpaqueError
    parts.append(code)
    for cell, name, attributes in reads:
        if cell is not None:
            value = function.__closure__[cell].cell_contents
        else:
            scope = function.__globals__
            value = scope[name] if name in scope else function.__builtins__[name]
        _add(_follow(value, attributes) if attributes else value, parts, tensors)
    if function.__defaults__ or function.__kwdefaults__:
        _add((function.__defaults__, function.__kwdefaults__), parts, tensors)


def _add(value: Any, parts: list[Any], tensors: list[Tensor]) -> None:
    kind = type(value)
    if kind in _PLAIN:
        parts.append((kind, value))
    elif kind is Tensor or kind is torch.nn.Parameter:
        for at, other in enumerate(tensors):
            if other is value:
                parts.append(at)
                return
        tensors.append(value)
        parts.append((value.dtype, value.shape, value.device))
    elif kind is float:
        parts.append(value.hex())
    elif id(value) in _PURE:
        parts.append(value)
    elif len(parts) > _MOST_PARTS:
        raise OpaqueError
    elif kind is FunctionType:
        _add_function(value, parts, tensors)
    else:
        items = _items_of(kind, value)
        parts.append((kind, len(items)))
        for item in items:
            _add(item, parts, tensors)


def _items_of(kind: type, value: Any) -> Any:
    if kind in (tuple, list, torch.Size, dict) and len(value) < _MOST_PARTS:
        return [*value, *value.values()] if kind is dict else value
    if kind is BlockMask:
        return value.mask_mod, value.kinds, *value.shape, *value.tile
    if kind is functools.partial:
        return value.func, value.args, value.keywords
    raise OpaqueError


def signature_of(*values: Any) -> tuple[tuple[Any, ...], list[Tensor]] | None:
    """The key and the tensors that the values reach, or None. The key holds no tensor."""
    parts: list[Any] = []
    tensors: list[Tensor] = []
    try:
        for value in values:
            _add(value, parts, tensors)
    except (OpaqueError, AttributeError, KeyError, ValueError, RuntimeError):
        return None
    return tuple(parts), tensors
