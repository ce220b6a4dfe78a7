"""Jagged nested tensors in the SDPA twin: their values are packed sequences."""

from typing import Any

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._assertions import check

_NAMES = ("query", "key", "value")


def is_jagged(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested and tensor.layout == torch.jagged


def read_layout(query: Any, key: Any, value: Any, attn_mask: Any) -> dict[str, Any] | None:
    """The keywords of `packed_attention`; None if the ragged axis is only a batch axis."""
    for name, tensor in zip(_NAMES, (query, key, value), strict=True):
        if not is_jagged(tensor):
            raise ValueError(f"{name} is not a jagged nested tensor; expected all three to be so")
        if _form(tensor) != _form(query):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected the batch size, the rank and "
                f"the ragged axis of query's {tuple(query.shape)}"
            )
    if attn_mask is not None:
        raise ValueError("attn_mask is given with nested tensors; expected None, as in PyTorch")
    _, rank, axis = _form(query)
    if axis == 1 and rank > 3:
        _check_same_sequences("key", key, "query", query)
        _check_same_sequences("value", value, "query", query)
        return None
    if axis != rank - 2 or rank > 4:
        raise ValueError(
            f"query has shape {tuple(query.shape)}; expected (batch, heads, ragged length, head "
            "size), the same without heads, or a ragged axis 1"
        )
    _check_same_sequences("value", value, "key", key)
    for name, tensor in (("query", query), ("key", key)):
        if tensor.lengths() is not None:
            check(
                ((tensor.lengths() >= 0) & (tensor.lengths() <= tensor.offsets().diff())).all(),
                f"{name} has sequences that overlap or are out of order; make it contiguous",
            )
    return {
        "q_starts": query.offsets(),
        "kv_starts": key.offsets(),
        "q_lengths": query.lengths(),
        "kv_lengths": key.lengths(),
    }


def _form(tensor: Tensor) -> tuple[int, int, int]:
    return tensor.shape[0], tensor.ndim, _private.ragged_axis(tensor)


def _check_same_sequences(name: str, tensor: Any, other_name: str, other: Any) -> None:
    """Tensors that were nested separately have equal offsets, but not the same."""
    if tensor.offsets() is other.offsets() and tensor.lengths() is other.lengths():
        return
    first, second = (
        torch.stack([x.offsets()[:-1], x.offsets().diff() if x.lengths() is None else x.lengths()])
        for x in (tensor, other)
    )
    check((first == second).all(), f"{name} has other offsets or lengths than {other_name}")


def nest_like(query: Tensor, values: Tensor) -> Tensor:
    """As in PyTorch, the ragged axis is outermost in memory, so the heads can be flattened."""
    axis = _private.ragged_axis(query)
    if axis == 1:
        return _private.with_values(query, values)
    return _private.with_values(query, values.transpose(0, 1).contiguous()).transpose(1, 2)
