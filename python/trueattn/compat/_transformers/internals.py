"""The names of transformers that have no public form, and the oldest release that has them."""

from typing import Any

import torch
from transformers.utils.versions import require_version

require_version("transformers>=5.4.0.dev0", "trueattn builds masks by the interface of 5.4.")

from transformers.utils.output_capturing import _active_collector  # noqa: E402

IMPLEMENTATION = "_attn_implementation"  # The attribute of a config.


def collected_outputs() -> dict[str, Any] | None:
    """What the hooks of the model that is running record, by the name of each output."""
    if torch.compiler.is_compiling():
        return _active_collector.global_var  # type: ignore[no-any-return, unused-ignore]
    return _active_collector.get()  # type: ignore[no-any-return, no-untyped-call, unused-ignore]


def has_fused_attention(model: Any) -> bool:
    return bool(model._supports_sdpa or model._supports_flash_attn)
