"""Where a call runs, and whether it may bypass PyTorch's dispatcher."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

_is_wrapped = torch._C._dispatch_isTensorSubclassLike


@functools.cache
def _allocator(cuda_index: int) -> Callable[[int], Tensor]:
    device = torch.device("cpu") if cuda_index < 0 else torch.device("cuda", cuda_index)
    return functools.partial(torch.empty, dtype=torch.uint8, device=device)


def context(tensor: Tensor) -> tuple[int, int, Callable[[int], Tensor]]:
    """The stream, thread count and workspace allocator of a `_native` call on this tensor."""
    if tensor.is_cuda:
        index = tensor.get_device()
        return torch._C._cuda_getCurrentRawStream(index), 0, _allocator(index)
    return 0, torch.get_num_threads(), _allocator(-1)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors in memory, and nothing traces or transforms the call.

    `_native` may then read them directly, which takes a fraction of an operator's time.
    """
    if (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    ):
        return False
    for tensor in tensors:
        # The first test also covers dispatch modes and the meta device. Autograd makes zero
        # tensors, which have no memory.
        if tensor is not None and (
            _is_wrapped(tensor) or tensor.is_neg() or tensor._is_zerotensor()
        ):
            return False
    return True
