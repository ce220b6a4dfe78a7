"""`output_attentions`."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from trueattn.compat._transformers import invariance
from trueattn.compat._transformers.internals import collected_outputs
from trueattn.torch import attention_weights


def are_asked_for(module: torch.nn.Module, keywords: dict[str, Any]) -> bool:
    """Many models pass the argument on to no layer, and none passes on what its config says."""
    if keywords.get("output_attentions"):
        return True
    if (collected := collected_outputs()) is not None:
        return any(name.endswith("attentions") for name in collected)
    by_config = getattr(getattr(module, "config", None), "output_attentions", False)
    return bool(by_config) and keywords.get("output_attentions") is None


def of_layer(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """`options` are those of `attention`."""
    with invariance.suspended() if invariance.is_active() else contextlib.nullcontext():
        return attention_weights(
            q, k, **{name: x for name, x in options.items() if name != "return_lse"}
        )
