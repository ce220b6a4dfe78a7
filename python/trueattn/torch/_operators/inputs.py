"""Reads the tensors that `attention` and `ring_attention` are given."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trueattn._arguments import MAX_BATCH_AXES, is_integer, is_symbolic, plain_number, read_integer
from trueattn._operands import (
    COUNTS,
    INPUTS,
    LAYOUT,
    REQUIRED,
    Inputs,
    inputs_where,
    named,
    replaced,
)
from trueattn._scale import check_scale, with_trained_scale
from trueattn.torch import _private
from trueattn.torch._ops import ARRAY_OPS
from trueattn.torch._runtime import (
    cast,
    check_devices,
    is_dtensor,
    is_on_tpu,
    is_plain,
    readable,
    to_device,
    unwrapped,
)

_HALF_TYPES = (torch.float16, torch.bfloat16)
_LOWERED = ("q", *inputs_where("types", "like_q"))
_NEVER_ROUNDED = inputs_where("types", "like_q_or_float32")
_REQUIRED_COUNT = len(REQUIRED)


def split_offset(q_offset: Any) -> tuple[Any, Any]:
    """The scalar `q_offset` and the input `q_offsets`, of which one at most is not None."""
    return (q_offset, None) if q_offset is None or is_integer(q_offset) else (None, q_offset)


def with_scale(given: Inputs[Any], numbers: tuple[Any, ...]) -> tuple[Inputs[Any], tuple[Any, ...]]:
    """Moves a scale that is a tensor from the arguments of `read_scalars` to the inputs."""
    q, scale = given.q, numbers[3]
    if not (isinstance(scale, Tensor) and isinstance(q, Tensor) and q.is_floating_point()):
        return given, numbers
    check_scale(scale, scale.is_floating_point())
    if not scale.is_cpu:
        check_devices([("q", q), ("scale", scale)])
    if is_dtensor(q):
        from trueattn.torch._distributed.joining import replicated  # It is slow to import.

        refuse_transforms([scale])
        scale = replicated(scale, q.device_mesh)  # type: ignore[attr-defined]
    if (scale.requires_grad or not is_plain(scale)) and is_dtensor(q) == is_dtensor(scale):
        q, scale = with_trained_scale(ARRAY_OPS, readable("q", q), readable("scale", scale))
    return replaced(given, q=q, scales=scale), (*numbers[:3], None, *numbers[4:])


def read_inputs(given: Inputs[Any]) -> Inputs[Any]:
    """Checks only what must hold before the core's validator can be asked, and applies autocast."""
    for name, tensor in (("q", given.q), ("k", given.k), ("v", given.v)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is of type {type(tensor).__name__}; expected a tensor")
        if tensor.is_nested:
            raise TypeError(f"{name} is a nested tensor; expected its values, in packed_attention")
        if not 3 <= tensor.ndim <= 3 + MAX_BATCH_AXES and (
            name == "q" or given.page_table is None or tensor.ndim < 3
        ):
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; expected (length, heads, size) "
                f"after at most {MAX_BATCH_AXES} batch axes"
            )
    for value in given[_REQUIRED_COUNT:]:
        if value is not None and not (isinstance(value, Tensor) and value.ndim):
            given = Inputs(
                *[_to_tensor(name, x, given.q) for name, x in zip(INPUTS, given, strict=True)]
            )
            break
    return autocast(given)


def refuse_dtensors(inputs: Inputs[Any]) -> None:
    for spec, tensor in zip(INPUTS.values(), inputs, strict=True):
        if tensor is not None and is_dtensor(unwrapped(tensor)):
            refuse_transforms(inputs)
            raise TypeError(f"{spec.keyword} is a DTensor; expected a plain tensor, as q is")


def refuse_transforms(tensors: Iterable[Tensor | None]) -> None:
    """For a call on DTensors. PyTorch would raise too, but with no word of the cause."""
    if torch.compiler.is_compiling():
        return
    for x in tensors:
        if x is not None and (unwrapped(x) is not x or _private.has_tangent(x)):
            raise NotImplementedError(
                "attention on DTensors is under torch.func or has a tangent; expected plain "
                "tensors there, or torch.autograd.grad, which takes create_graph=True"
            )


def _to_tensor(field: str, value: Any, q: Tensor) -> Tensor | None:
    if value is None:
        return None
    spec = INPUTS[field]
    takes_an_int = spec.types == "index" and not spec.axes
    if isinstance(value, Tensor):
        if field in LAYOUT and not value.ndim:
            raise ValueError(f"{spec.keyword} has shape (); expected at least one axis")
        # As everywhere in PyTorch, a 0-d CPU tensor mixes with any device.
        if value.ndim or not value.is_cpu:
            return value
        if not (takes_an_int and value.dtype == torch.int64 and is_on_tpu(q)):
            return to_device(spec.keyword, value, q.device)
        value = value.item()
    value = plain_number(value)
    if not (takes_an_int and (is_integer(value) or is_symbolic(value))):
        raise TypeError(f"{spec.keyword} is of type {type(value).__name__}; expected a tensor")
    number, dtype = read_integer(spec.keyword, value), torch.int64
    if is_on_tpu(q):
        # torchax would wrap a large number around.
        number, dtype = min(max(number, 0), 2**31 - 1) if field in COUNTS else number, torch.int32
        if abs(number) >= 2**31:
            raise ValueError(f"{spec.keyword} is a tensor of {number}; expected an int on a TPU")
    return torch.full((), number, dtype=dtype, device=q.device)


def autocast(inputs: Inputs[Any]) -> Inputs[Any]:
    """Lowers q and what has its type, if autocast is on. A bias is never rounded."""
    device_type = "cuda" if inputs.q.is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type) or inputs.q.device.type != device_type:
        return inputs
    return lowered(inputs, torch.get_autocast_dtype(device_type))


def lowered(inputs: Inputs[Any], dtype: torch.dtype) -> Inputs[Any]:
    tensors = named(INPUTS, inputs)
    for name in _LOWERED:
        if name in tensors and tensors[name].dtype in (torch.float32, *_HALF_TYPES):
            tensors[name] = cast(name, tensors[name], dtype)
    for name in _NEVER_ROUNDED:
        tensor = tensors.get(name)
        if (
            tensor is not None
            and tensor.dtype in _HALF_TYPES
            and tensor.dtype != tensors["q"].dtype
        ):
            tensors[name] = cast(name, tensor, torch.float32)
    return Inputs(**tensors)
