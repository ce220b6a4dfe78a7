"""The JAX front."""

from trueattn.jax._attention import attention
from trueattn.jax._ring import from_zigzag, merge_attention, ring_attention, to_zigzag

__all__ = [
    "attention",
    "from_zigzag",
    "merge_attention",
    "ring_attention",
    "to_zigzag",
]
