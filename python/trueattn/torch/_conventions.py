"""Conventions that several of the PyTorch drop-ins translate."""

import contextlib

import torch
from torch import Tensor

from trueattn.torch._runtime import cast


def check_rank(name: str, tensor: object, axes: str, lowest: int, highest: int | None) -> None:
    """Checks a tensor before a drop-in moves its axes, so that the error speaks of the caller's."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
    if tensor.is_nested:
        raise NotImplementedError(
            f"{name} is a nested tensor; expected its values, in a packed call"
        )
    if tensor.ndim < lowest or (highest is not None and tensor.ndim > highest):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {axes}")


def score_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def without_autocast(q: Tensor) -> contextlib.AbstractContextManager[object]:
    device_type = "cuda" if q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return contextlib.nullcontext()
    return torch.autocast(device_type, enabled=False)


def mask_or_bias(
    name: str, attn_mask: Tensor | None, q: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """(mask, bias) for an argument that is either boolean or added to the scores."""
    if attn_mask is None or attn_mask.dtype == torch.bool:
        return attn_mask, None
    if not attn_mask.is_floating_point():
        raise TypeError(f"{name} has type {attn_mask.dtype}; expected bool or a float type")
    is_accepted = attn_mask.dtype in (q.dtype, torch.float32)
    return None, attn_mask if is_accepted else cast(name, attn_mask, score_dtype(q))


def heads_first(out: Tensor, query: Tensor) -> Tensor:
    """Our (..., T, H, E) as (..., H, T, E), with the query's order of axes in memory.

    Callers `view` it. As in PyTorch, it is contiguous if the query's last axis is not innermost.
    """
    out = out.transpose(-2, -3)
    if query.is_contiguous() or query.ndim != out.ndim or query.stride(-1) != 1:
        return out.contiguous()
    if query.ndim == 4 and query.stride(0) > query.stride(2) > query.stride(1) > 0:  # As ours is.
        return out
    order = _axes_outermost_first(query)
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(out.ndim)])


def _axes_outermost_first(tensor: Tensor) -> list[int]:
    """The last axis keeps its place, and so does one along which the tensor does not move."""
    moving = [
        dim for dim in range(tensor.ndim - 1) if tensor.stride(dim) != 0 and tensor.shape[dim] != 1
    ]
    # Sorted by hand, since `torch.compile` can compare symbolic strides but not sort by them.
    ordered: list[int] = []
    for dim in moving:
        outer = [other for other in ordered if tensor.stride(other) >= tensor.stride(dim)]
        ordered.insert(len(outer), dim)
    return [ordered[moving.index(dim)] if dim in moving else dim for dim in range(tensor.ndim)]
