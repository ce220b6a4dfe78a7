"""Conventions that several of the PyTorch drop-ins translate."""

import torch
from torch import Tensor


def check_rank(name: str, tensor: object, axes: str, lowest: int, highest: int | None) -> None:
    """Checks a tensor before a drop-in moves its axes, so that the error speaks of the caller's."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
    if tensor.is_nested:
        raise NotImplementedError(f"{name} is a nested tensor; pack it and pass segment ids")
    if tensor.ndim < lowest or (highest is not None and tensor.ndim > highest):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {axes}")


def score_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


def mask_or_bias(
    name: str, attn_mask: Tensor | None, q: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """(mask, bias) for an argument that is either boolean or added to the scores."""
    if attn_mask is None or attn_mask.dtype == torch.bool:
        return attn_mask, None
    if not attn_mask.is_floating_point():
        raise TypeError(f"{name} has type {attn_mask.dtype}; expected bool or a float type")
    is_accepted = attn_mask.dtype in (q.dtype, torch.float32)
    return None, attn_mask if is_accepted else attn_mask.to(score_dtype(q))


def heads_first(out: Tensor, query: Tensor) -> Tensor:
    """Our (..., T, H, E) as (..., H, T, E), contiguous if the query was: callers `view` it."""
    out = out.transpose(-2, -3)
    return out.contiguous() if query.is_contiguous() else out
