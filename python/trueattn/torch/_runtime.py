"""Where a call runs, and whether it may bypass PyTorch's dispatcher."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from trueattn import _native
from trueattn._arguments import Layout
from trueattn.torch import _private
from trueattn.torch._private import is_subclass_like, is_zero_tensor


@functools.cache
def allocator(cuda_index: int) -> Callable[[int], Tensor]:
    device = torch.device("cpu") if cuda_index < 0 else torch.device("cuda", cuda_index)
    return functools.partial(torch.empty, dtype=torch.uint8, device=device)


def context(tensor: Tensor) -> tuple[int, int, Callable[[int], Tensor]]:
    """The stream, thread count and workspace allocator of a `_native` call on this tensor."""
    if tensor.is_cuda:
        index = tensor.get_device()
        return _private.current_cuda_stream(index), 0, allocator(index)
    return 0, torch.get_num_threads(), allocator(-1)


def is_dtensor(tensor: Tensor | None) -> bool:
    """Does not import `torch.distributed.tensor`, which is slow, and which some builds lack."""
    return type(tensor) is not Tensor and hasattr(tensor, "device_mesh")


def unwrapped(tensor: Tensor) -> Tensor:
    """What lies beneath the wrappers of `torch.func`, to be looked at and not computed with."""
    if not torch.compiler.is_compiling() and _private.transforms_are_active():
        return torch.func.debug_unwrap(tensor)
    return tensor


def is_on_tpu(tensor: Tensor) -> bool:
    """Whether this is a tensor of torch-tpu, or of torchax, wherever JAX keeps that."""
    if tensor.is_cpu or tensor.is_cuda:
        return False
    return unwrapped(tensor).device.type in ("tpu", "jax")


# What may watch or transform a call, and what makes a tensor other than its memory says. Autograd
# makes zero tensors, which have no memory.
WATCHERS = (_private.transforms_are_active, _private.is_in_dual_level, _private.is_jit_tracing)
DISGUISES = (is_subclass_like, Tensor.is_neg, is_zero_tensor)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in memory, and nothing watches or transforms the call.

    `_native` may then read them directly, which takes a fraction of an operator's time.
    """
    if torch.compiler.is_compiling() or has_torch_function(tensors):
        return False
    for watches in WATCHERS:
        if watches():
            return False
    for tensor in tensors:
        if tensor is not None:
            for disguises in DISGUISES:
                if disguises(tensor):
                    return False
    return True


def profiled(name: str, kernel: Callable[..., Any], inputs: Iterable[Any]) -> Callable[..., Any]:
    """The kernel of an operator that a call bypasses, with that operator's entry in a profile."""
    if not _private.is_profiling():
        return kernel

    def run(*arguments: Any) -> Any:
        with _private.record_operator(f"trueattn::{name}", list(inputs)):
            return kernel(*arguments)

    return run


def exports_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def is_checked_without_data(arguments: Iterable[object]) -> bool:
    """Whether an operator's shape rule has to validate these arguments.

    A compiled call is left to fail when it runs, where no compiler wraps the exception. A meta
    tensor's call never runs.
    """
    return not torch.compiler.is_compiling() or any(
        isinstance(argument, Tensor) and argument.device.type == "meta" for argument in arguments
    )


def check_devices(tensors: Iterable[tuple[str, Tensor | None]]) -> None:
    """All must be on the device of the first."""
    (first_name, first), *others = [(name, x) for name, x in tensors if x is not None]
    for name, tensor in others:
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device}; expected {first_name}'s {first.device}"
            )


def layout_of(tensor: Tensor, without_dim: int | None = None) -> Layout:
    """A tensor for the core's validators. Symbolic sizes count at their example values."""
    shape = [size for dim, size in enumerate(tensor.shape) if dim != without_dim]
    return Layout(str(tensor.dtype).removeprefix("torch."), [*map(_private.example_value, shape)])


def readable(name: str, tensor: Tensor) -> Tensor:
    """Checks a tensor's storage before PyTorch copies from it, which it would do unchecked."""
    if not torch.compiler.is_compiling():
        inner = unwrapped(tensor)
        if not (
            is_subclass_like(inner) or is_zero_tensor(inner) or inner.is_neg() or is_on_tpu(inner)
        ):
            _native.check_storage(name, inner)
    return tensor


def snapshot(name: str, tensor: Tensor) -> Tensor:
    """A copy for the backward pass, in which broadcast axes still take no memory."""
    readable(name, tensor)
    # A tracer would replay the choice of axes on tensors with other strides.
    if not (is_plain(tensor) and 0 in tensor.stride()):
        return tensor.clone()
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.clone().expand(tensor.shape)


def is_known(condition: Any) -> bool:
    """A condition on sizes, which counts as false if it depends on data that a compiler lacks."""
    if not (torch.compiler.is_compiling() or isinstance(condition, torch.SymBool)):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else readable(name, tensor).to(dtype)


def to_device(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Brings one number, or a short row of them, to a call's device.

    From the CPU each travels as a kernel's argument. A copy would wait for the device, and fail
    while a CUDA graph is captured.
    """
    if tensor.device == device:
        return tensor
    if tensor.device.type == "meta":
        raise ValueError(f"{name} is on meta; expected the CPU or {device}")
    readable(name, tensor)
    # Under vmap a number may stand for a whole tensor.
    if tensor.device.type != "cpu" or tensor.ndim > 1 or _private.transforms_are_active():
        return tensor.to(device)
    if tensor.ndim:
        return torch.stack([to_device(name, item, device) for item in tensor.unbind()])
    return torch.zeros((), dtype=tensor.dtype, device=device) + tensor
