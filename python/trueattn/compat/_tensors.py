"""Checks a drop-in's tensors before PyTorch's operators, which check no storage, read them."""

from typing import Any

import torch
from torch import Tensor

from trueattn.compat._values import unwrap
from trueattn.torch._conventions import check_rank
from trueattn.torch._private import has_tangent
from trueattn.torch._registration import needs_gradient
from trueattn.torch._runtime import check_devices, is_dtensor, is_plain, readable


def check_tensor(name: str, tensor: Any, axes: str, lowest: int, highest: int | None) -> None:
    check_rank(name, tensor, axes, lowest, highest)
    readable(name, tensor.to_local() if is_dtensor(tensor) else tensor)


def check_indices(name: str, tensor: Any, axes: str, rank: int) -> None:
    check_tensor(name, tensor, axes, rank, rank)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {tensor.dtype}; expected int32 or int64")


def check_rows(name: str, tensor: Any, rows: int, columns: str | None = None) -> None:
    """Checks indices of which each sequence has one, or a row of `columns`."""
    axes = f"({rows},)" if columns is None else f"({rows}, {columns})"
    check_indices(name, tensor, axes, 1 if columns is None else 2)
    if tensor.shape[0] != rows:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {axes}")


def beside(q: Tensor, name: str, indices: Tensor) -> Tensor:
    """On q's device. Indices may come from the CPU, where they are checked with no wait."""
    if not indices.is_cpu:
        check_devices([("q", q), (name, indices)])
    return indices.to(q.device, non_blocking=True)


def read_numbers(name: str, value: Any) -> Any:
    """The Python numbers in a tensor or an array, or in a sequence of them."""
    if isinstance(value, (tuple, list)):
        return tuple(read_numbers(name, item) for item in value)
    if isinstance(value, Tensor):
        if value.is_meta:
            raise ValueError(f"{name} is on meta; expected a number, or a tensor that holds one")
        readable(name, value)
        if needs_gradient(value) or (not torch.compiler.is_compiling() and has_tangent(value)):
            raise NotImplementedError(f"{name} has no derivative; detach it")
    return unwrap(value)


def read_scale(name: str, value: Any) -> Any:
    """A number, or a tensor if it may have a derivative."""
    is_scale = isinstance(value, Tensor) and value.is_floating_point() and not value.ndim
    if is_scale and not value.is_meta and (value.requires_grad or not is_plain(value)):
        return value
    return read_numbers(name, value)
