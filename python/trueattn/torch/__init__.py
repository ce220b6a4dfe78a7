"""The PyTorch front end."""

from trueattn.torch import functional
from trueattn.torch._attention import attention, packed_attention
from trueattn.torch._block_mask import block_mask
from trueattn.torch._patch import patch
from trueattn.torch._ring import from_zigzag, merge_attention, ring_attention, to_zigzag
from trueattn.torch._sdpa import scaled_dot_product_attention
from trueattn.torch._weights import attention_weights

__all__ = [
    "attention",
    "attention_weights",
    "block_mask",
    "from_zigzag",
    "functional",
    "merge_attention",
    "packed_attention",
    "patch",
    "ring_attention",
    "scaled_dot_product_attention",
    "to_zigzag",
]
