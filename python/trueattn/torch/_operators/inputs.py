"""Reads the arguments that `attention` and `ring_attention` share."""

from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import (
    MAX_BATCH_AXES,
    Inputs,
    Scalars,
    is_integer,
    is_symbolic,
    plain_number,
    read_integer,
    read_scalars,
)
from trueattn.torch._operators.kernels import Tensors
from trueattn.torch._runtime import cast, to_device

_NAMES = tuple("q_offset" if name == "q_offsets" else name for name in Inputs._fields)
_ONE_PER_ENTRY = ("q_offset", "q_lengths", "kv_lengths")
_HALF_TYPES = (torch.float16, torch.bfloat16)


def read_call(
    q: Any, k: Any, v: Any, bias: Any = None, mask: Any = None, causal: Any = False,
    window: Any = None, q_offset: Any = None, q_positions: Any = None, q_lengths: Any = None,
    kv_lengths: Any = None, q_segment_ids: Any = None, kv_segment_ids: Any = None,
    scale: Any = None, softcap: Any = None, alibi_slopes: Any = None, sinks: Any = None,
    dropout: Any = 0.0,
) -> tuple[Tensors, Scalars]:  # fmt: skip
    """The fields of `Inputs` up to the dropout words, after autocast, and the scalars."""
    q_offsets = None
    if q_offset is not None and not is_integer(q_offset):
        q_offset, q_offsets = None, q_offset
    tensors = _read_tensors((
        q, k, v, bias, mask, q_offsets, q_positions, q_lengths, kv_lengths, q_segment_ids,
        kv_segment_ids, alibi_slopes, sinks,
    ))  # fmt: skip
    return tensors, read_scalars(causal, window, q_offset, scale, softcap, dropout)


def is_dtensor(tensor: Tensor | None) -> bool:
    """Does not import `torch.distributed.tensor`, which is slow, and which some builds lack."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def refuse_dtensors(tensors: Tensors) -> None:
    for name, tensor in zip(_NAMES, tensors, strict=False):
        if tensor is not None and is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor; expected a plain tensor, as q is")


def _read_tensors(given: tuple[Any, ...]) -> Tensors:
    """Checks only what must hold before the core's validator can be asked."""
    q, k, v = given[:3]
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; expected a packed one, with segment ids")
        if not 3 <= tensor.ndim <= 3 + MAX_BATCH_AXES:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected (length, heads, size) "
                f"after at most {MAX_BATCH_AXES} batch axes"
            )
    for value in given[3:]:
        if value is not None and not (isinstance(value, Tensor) and value.ndim):
            given = tuple(_to_tensor(name, x, q) for name, x in zip(_NAMES, given, strict=False))
            break
    return autocast(given)


def _to_tensor(name: str, value: Any, q: Tensor) -> Tensor | None:
    if value is None:
        return None
    if isinstance(value, Tensor):
        # As everywhere in PyTorch, a 0-d CPU tensor mixes with any device.
        return to_device(name, value, q.device) if value.ndim == 0 and value.is_cpu else value
    value = plain_number(value)
    if name not in _ONE_PER_ENTRY or not (is_integer(value) or is_symbolic(value)):
        raise TypeError(f"{name} is of type {type(value).__name__}; expected a tensor")
    return torch.full((), read_integer(name, value), dtype=torch.int64, device=q.device)


def autocast(tensors: Tensors) -> Tensors:
    """Lowers q, k and v if autocast is on. The bias, which follows them, is never rounded."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or tensors[0].device.type != device_type:
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    q, k, v, bias, *others = tensors
    q, k, v = [
        cast(name, x, dtype) if x.dtype in (torch.float32, *_HALF_TYPES) else x
        for name, x in (("q", q), ("k", k), ("v", v))
    ]
    if bias is not None and bias.dtype in _HALF_TYPES and bias.dtype != q.dtype:
        bias = cast("bias", bias, torch.float32)
    return (q, k, v, bias, *others)
