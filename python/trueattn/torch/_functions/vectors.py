"""Indexing of captured tensors, and the short vectors that it may leave."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from trueattn._expressions import unsupported
from trueattn.torch._functions.scalars import Scalar, Trace, Traced, lift, load


class _Sequence(Traced):
    __slots__ = ()
    shape: Any
    __getitem__: Any

    def __len__(self) -> int:
        return self.shape[0]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Traced]:
        return iter([self[at] for at in range(self.shape[0])])


class Part(_Sequence):
    """A captured tensor with some axes indexed. `indices` has None for the others."""

    __slots__ = ("indices", "tensor")

    def __init__(self, trace: Trace, tensor: Tensor, indices: Sequence[Scalar | None]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices

    @property
    def shape(self) -> torch.Size:
        sizes = zip(self.tensor.shape, self.indices, strict=True)
        return torch.Size([size for size, index in sizes if index is None])

    @property
    def dtype(self) -> torch.dtype:
        return self.trace.real_type if self.tensor.dtype.is_floating_point else self.tensor.dtype

    def __getitem__(self, key: Any) -> Traced:
        return indexed(self.trace, self.tensor, self.indices, key)


class Vector(_Sequence):
    """It is unrolled into an expression for each element."""

    __slots__ = ("items",)

    def __init__(self, trace: Trace, items: Sequence[Scalar]) -> None:
        self.trace, self.items = trace, items

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.items)])

    @property
    def dtype(self) -> Any:
        return self.items[0].dtype if self.items else None

    def __getitem__(self, key: Any) -> Traced:
        if type(key) is not int:
            raise unsupported("an index into a computed vector")
        return self.items[key]


def indexed(trace: Trace, tensor: Tensor, known: Sequence[Scalar | None], key: Any) -> Traced:
    """Applies `key` to the axes that have no index in `known`."""
    items, indices = list(key) if type(key) is tuple else [key], list(known)
    free = [axis for axis, index in enumerate(known) if index is None]
    for at, item in enumerate(items):
        if item is Ellipsis:
            items[at : at + 1] = [slice(None)] * (len(free) - len(items) + 1)
            break
    if len(items) > len(free):
        raise IndexError(f"a tensor with {len(free)} axes gets {len(items)} indices")
    for axis, item in zip(free, items, strict=False):
        if type(item) is not slice:
            indices[axis] = _read_index(trace, item)
        elif not (item.start is None and item.stop is None and item.step is None):
            tensor = tensor[(slice(None),) * axis + (item,)]
    outer = -1
    for index in indices:
        if index is None:
            return Part(trace, tensor, indices)
    for index, size in zip(indices, tensor.shape, strict=True):
        outer = trace.index(index.place, size, outer)  # type: ignore[union-attr]
    return load(trace, tensor, outer)


def _read_index(trace: Trace, item: Any) -> Scalar:
    index = lift(trace, item)
    if index.dtype is trace.real_type or index.dtype is torch.bool or index.dtype is torch.uint8:
        raise IndexError(f"an index has type {index.dtype}; expected a signed integer")
    return index


def is_vector(x: Any) -> bool:
    return isinstance(x, (Part, Vector)) or (isinstance(x, Tensor) and x.numel() != 1)


def elements(trace: Trace, x: Any) -> Sequence[Scalar]:
    if not is_vector(x):
        return [lift(trace, x)]
    if isinstance(x, Vector):
        return x.items
    if len(x.shape) != 1:
        raise TypeError(
            f"a value in score_mod or mask_mod has shape {tuple(x.shape)}; expected one number, or"
            " a vector that is then reduced"
        )
    part: Any = x if isinstance(x, Part) else Part(trace, x, [None])
    return [part[index] for index in range(x.shape[0])]


def elementwise(trace: Trace, function: Callable[..., Scalar], *operands: Any) -> Traced:
    for operand in operands:
        if type(operand) is not Scalar and is_vector(operand):
            break
    else:
        return function(*[lift(trace, x) for x in operands])
    columns = [elements(trace, x) for x in operands]
    lengths = {len(column) for column in columns} - {1}
    if len(lengths) > 1:
        raise ValueError(f"a function combines vectors of lengths {sorted(lengths)}; expected one")
    count = lengths.pop() if lengths else 1
    return Vector(trace, [function(*[x[at % len(x)] for x in columns]) for at in range(count)])
