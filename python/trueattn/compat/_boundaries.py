"""What the values of cumulative lengths say. They are read only where that costs no wait."""

from typing import Any

import torch
from torch import Tensor

from trueattn.compat._packing import lengths_of, sequence_of_each_token
from trueattn.torch import _private
from trueattn.torch._runtime import exports_to_onnx, is_on_tpu


def is_free_to_read(starts: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or _private.is_jit_tracing()
    return starts.is_cpu and not (is_traced or _private.is_subclass_like(starts))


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


def check_order(name: str, starts: Tensor, total: int) -> None:
    """As `check`, and names the values if it can."""
    is_ordered = (starts[0] >= 0) & (starts[-1] <= total) & (starts[1:] >= starts[:-1]).all()
    expected = "expected numbers that never fall, from 0 up to at most the number of tokens"
    if not is_free_to_read(starts):
        require(is_ordered, f"{name} is impossible; {expected}")
    elif not is_ordered:
        raise ValueError(f"{name} is {starts}; {expected}, {total}")


def may_have_gaps(q_starts: Tensor, kv_starts: Tensor) -> bool:
    """Whether a token before the last sequence's end may be in none, or in one with no partner."""
    if not (is_free_to_read(q_starts) and is_free_to_read(kv_starts)):
        return True
    is_one_sided = (lengths_of(q_starts) == 0) != (lengths_of(kv_starts) == 0)
    return bool(q_starts[0] > 0 or kv_starts[0] > 0 or is_one_sided.any())


def used_tokens(starts: Tensor, other_starts: Tensor, total: int) -> Tensor:
    """Whether each token is in a sequence that has tokens on the other side too."""
    # The last entry serves the tokens that are in no sequence.
    has_partner = lengths_of(torch.cat([other_starts, other_starts[-1:]])) > 0
    return has_partner[sequence_of_each_token(starts, total, starts.shape[0] - 1)]
