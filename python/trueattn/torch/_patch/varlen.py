"""How `patch` takes over `torch.nn.attention.varlen`: by the kernels of its operators."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from trueattn.torch import _private
from trueattn.torch._conventions import heads_first
from trueattn.torch._patch import takeover
from trueattn.torch._sdpa import Call

_DEVICE_KEYS = ("CPU", "CUDA")
# PyTorch's derivative would call its own kernels. Inference mode skips these keys.
_EARLIER_KEYS = ("AutogradCPU", "AutogradCUDA", "FuncTorchDynamicLayerFrontMode")
# The operators' parameters that only choose among PyTorch's kernels, or that its function checks.
_IGNORED = ("backend", "return_lse", "enable_gqa")


def _serve(operator: Any, pytorchs: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # The drop-ins import this package.
    from trueattn.compat import torch_varlen

    given = dict(zip(_private.parameters_of(operator), args, strict=False)) | kwargs
    given = {name: value for name, value in given.items() if name not in _IGNORED}
    given |= {"enable_gqa": True, "return_aux": torch_varlen.AuxRequest(lse=True)}
    query = given["query"]

    def by_trueattn() -> Any:
        # A compiler expects the types and strides of PyTorch's results.
        if "out" in given:
            return torch_varlen.varlen_attn_out(**given)[1].float()
        out, lse = torch_varlen.varlen_attn(**given)
        out = heads_first(out, query.transpose(0, 1)).transpose(0, 1)
        return out, lse.float(), _unused_random_state(query)

    call = Call(query, given["key"], given["value"], scale=given.get("scale"))
    return takeover.route(call, by_trueattn, lambda: pytorchs(*args, **kwargs))


def _unused_random_state(query: Tensor) -> Tensor:
    return query.new_zeros(2, dtype=torch.uint64)


def _replace(_: ModuleType, undo: contextlib.ExitStack) -> None:
    for name, keys in zip(
        _private.VARLEN_OPERATORS, (_DEVICE_KEYS + _EARLIER_KEYS, _DEVICE_KEYS), strict=True
    ):
        if (packet := getattr(torch.ops.torch_attn, name, None)) is not None:
            serve = functools.partial(_serve, packet.default)
            takeover.replace_kernels(undo, packet.default, keys, serve)
            undo.enter_context(_private.export_kernel(packet.default, serve))


install = takeover.OnImport(_private.VARLEN_MODULE, _replace).install
