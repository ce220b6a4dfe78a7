"""`output_attentions`."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trueattn.compat._transformers import invariance
from trueattn.compat._transformers.internals import collected_outputs
from trueattn.torch import attention_weights
from trueattn.torch._private import transforms_are_active, version_of


def are_asked_for(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Many models pass the argument on to no layer, and none passes on what its config says."""
    if keywords.get("output_attentions"):
        return True
    if (collected := collected_outputs()) is not None:
        return any(name.endswith("attentions") for name in collected)
    by_config = getattr(getattr(module, "config", None), "output_attentions", False)
    return bool(by_config) and keywords.get("output_attentions") is None


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_of(tensor)


def _unpack(saved: tuple[Tensor, int]) -> Tensor:
    """Hooks switch autograd's own check off."""
    tensor, version = saved
    if version_of(tensor) != version:
        raise RuntimeError("a tensor that the attention weights' gradient needs changed in place")
    return tensor


def of_layer(
    module: torch.nn.Module, q: Tensor, k: Tensor, options: dict[str, Any], share: Tensor | None
) -> Tensor:
    """`options` are those of `attention`, and `share` a factor for each row."""
    with contextlib.ExitStack() as stack:
        if invariance.is_active():
            stack.enter_context(invariance.suspended())
        if module.training and not (torch.compiler.is_compiling() or transforms_are_active()):
            # A checkpoint must save the same when it runs the layer again, and by then nothing
            # tells whether the weights were asked for.
            stack.enter_context(saved_tensors_hooks(_pack, _unpack))
        own = {name: x for name, x in options.items() if name != "return_lse"}
        weights = attention_weights(q, k, **own)
        return weights if share is None else weights * share
