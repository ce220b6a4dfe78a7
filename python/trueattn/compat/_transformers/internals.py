"""The names of transformers that have no public form, and the oldest release that has them."""

from typing import Any

from transformers.utils.versions import require_version

require_version("transformers>=5.4.0.dev0", "trueattn builds masks by the interface of 5.4.")

IMPLEMENTATION = "_attn_implementation"  # The attribute of a config.


def has_fused_attention(model: Any) -> bool:
    return bool(model._supports_sdpa or model._supports_flash_attn)
