"""The JAX front end."""

from trueattn.jax._attention import attention, packed_attention
from trueattn.jax._backends.choice import use_backend
from trueattn.jax._block_mask import block_mask
from trueattn.jax._dot_product import dot_product_attention
from trueattn.jax._ring import from_zigzag, merge_attention, ring_attention, to_zigzag
from trueattn.jax._weights import attention_weights

__all__ = [
    "attention",
    "attention_weights",
    "block_mask",
    "dot_product_attention",
    "from_zigzag",
    "merge_attention",
    "packed_attention",
    "ring_attention",
    "to_zigzag",
    "use_backend",
]
