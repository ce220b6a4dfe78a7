"""Checks of a tensor's values. They are read only where that costs no wait."""

from typing import Any

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._runtime import exports_to_onnx, is_on_tpu


def is_free_to_read(tensor: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or _private.is_jit_tracing()
    return tensor.is_cpu and not (is_traced or _private.is_subclass_like(tensor))


def require(holds: Tensor, message: str) -> None:
    """An assertion that fails when the device reaches it. ONNX has none."""
    if not torch.compiler.is_dynamo_compiling() and exports_to_onnx():
        return
    if is_on_tpu(holds):
        # torchax has no such assertion, so this waits for the value.
        if not holds.item():
            raise ValueError(message)
    elif _private.transforms_are_active():
        torch.ops.trueattn.require(holds, message)
    else:
        _private.assert_on_device(holds, message)


def _require_all(info: Any, in_dims: Any, holds: Tensor, message: str) -> tuple[None, None]:
    require(holds.all(), message)
    return None, None


# PyTorch's assertion has no rule for vmap. A compiler would drop an operator without a result, so
# this one is composite and leaves that assertion in the graph. Autograd must not open it up, as it
# would under `grad` before an outer vmap has seen it.
_LIBRARY = torch.library.Library("trueattn", "FRAGMENT")
_LIBRARY.define("require(Tensor holds, str message) -> ()")
_LIBRARY.impl("require", _private.assert_on_device, "CompositeImplicitAutograd")
_LIBRARY.impl("require", torch.library.fallthrough_kernel, "AutogradCPU")
_LIBRARY.impl("require", torch.library.fallthrough_kernel, "AutogradCUDA")
torch.library.register_vmap("trueattn::require", _require_all, lib=_LIBRARY)


def check(holds: Tensor, message: str) -> None:
    """Raises ValueError. Where the value is not free to read, an assertion fails instead."""
    if not is_free_to_read(holds):
        require(holds, message)
    elif not holds:
        raise ValueError(message)
