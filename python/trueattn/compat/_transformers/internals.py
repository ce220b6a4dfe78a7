"""The names of transformers that have no public form, and the oldest release that has them."""

from typing import Any

from transformers.utils.versions import require_version

require_version("transformers>=5.4.0.dev0", "trueattn builds masks by the interface of 5.4.")

IMPLEMENTATION = "_attn_implementation"  # The attribute of a config.


def has_fused_attention(model: Any) -> bool:
    return bool(model._supports_sdpa or model._supports_flash_attn)


def code_of(factory: str, *captures: str) -> object:
    """What all mask functions from a factory of `masking_utils` have in common.

    None if the factory or its variables have other names by now. Its masks are then built whole.
    """
    from transformers import masking_utils  # Older releases lack it, and are refused above.

    try:
        # A factory only captures its arguments, or checks that they are callable.
        code = getattr(masking_utils, factory)(*[object] * len(captures)).__code__
    except (AttributeError, TypeError):
        return None
    return code if set(code.co_freevars) == set(captures) else None


def captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
