"""Which valid calls of PyTorch's `scaled_dot_product_attention` the kernels cannot serve."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trueattn import _native
from trueattn._arguments import CUDA, MAX_BATCH_AXES
from trueattn.torch import _jagged, _private
from trueattn.torch._conventions import score_dtype
from trueattn.torch._operators import third_order
from trueattn.torch._runtime import is_dtensor, unwrapped
from trueattn.torch._sdpa import Call

MAX_HEAD_SIZE = 8192
_FLOAT_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in _FLOAT_TYPES}
# PyTorch's own subclasses that hand on any operator. They go by name to spare their imports.
_TRANSPARENT = ("FakeTensor", "FunctionalTensor", "DTensor", "AsyncCollectiveTensor")


class Reason(NamedTuple):
    """A block warns once for each `kind`, whatever values the `text` names."""

    kind: str
    text: str


def why_not(call: Call) -> Reason | None:
    """Why the call is beyond trueattn; None if it is not, or if it is wrong for PyTorch too."""
    if any(_jagged.is_jagged(x) for x in call[:3]):
        values: list[Any] = [x.values() if _jagged.is_jagged(x) else x for x in call[:4]]
        call = Call._make([*values, *call[4:]])
    query, value = call.query, call.value
    tensors = {"query": query, "key": call.key, "value": value}
    if call.attn_mask is not None:
        tensors["attn_mask"] = call.attn_mask
    for name, tensor in tensors.items():
        if reason := _why_unreadable(tensor):
            return Reason(f"a tensor {reason}", f"{name} {reason}")
    if query.dtype not in _FLOAT_TYPES:
        return Reason("the type", f"query has type {query.dtype}")
    if not query.is_cpu and (reason := _why_not_on(query.device)):
        return Reason("the device", f"query is on {query.device}, {reason}")
    for name, tensor in (("query", query), ("value", value)):
        if tensor.ndim and tensor.shape[-1] > MAX_HEAD_SIZE:
            text = f"{name} has head size {tensor.shape[-1]}, beyond {MAX_HEAD_SIZE}"
            return Reason("the head size", text)
    if call.scale is not None and not abs(call.scale) <= _LARGEST[score_dtype(query)]:
        return Reason("the scale", f"scale is {call.scale}")
    if _private.transforms_are_active():
        return _why_not_transformed(call)
    return None


def _why_unreadable(tensor: Tensor) -> str | None:
    if tensor.is_nested:
        return "is a nested tensor whose layout is not jagged"
    if tensor.layout is not torch.strided:
        return f"has layout {tensor.layout}"
    kind = type(tensor)
    if kind is Tensor or kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    is_transparent = kind.__module__.startswith("torch.") and kind.__name__ in _TRANSPARENT
    return None if is_transparent else f"is a {kind.__name__}, which has operators of its own"


@functools.cache
def _why_not_on(device: torch.device) -> str | None:
    if device.type == "meta":
        return None
    if device.type != "cuda" or torch.version.hip is not None:
        return "for which there are no kernels"
    try:
        _native.describe_device(CUDA, device.index)
    except RuntimeError as error:
        return f"where {error}"
    return None


def _why_not_transformed(call: Call) -> Reason | None:
    transforms, rank = _private.active_transforms(), max(x.ndim for x in call[:3])
    if {"Grad", "Jvp", "Vmap"} & {*transforms} and is_dtensor(unwrapped(call.query)):
        return Reason("a transformed DTensor", "query is a DTensor under torch.func")
    if transforms.count("Grad") + transforms.count("Jvp") > 2:
        return Reason(third_order.REASON, third_order.REASON)
    batch_axes = min(max(rank - 3, 0), MAX_BATCH_AXES) + transforms.count("Vmap")
    if batch_axes > MAX_BATCH_AXES:
        return Reason("vmap", f"vmap makes {batch_axes} batch axes, beyond {MAX_BATCH_AXES}")
    return None
