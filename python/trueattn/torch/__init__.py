"""The PyTorch front."""

from trueattn.torch._attention import attention
from trueattn.torch._ring import from_zigzag, merge_attention, ring_attention, to_zigzag

__all__ = ["attention", "from_zigzag", "merge_attention", "ring_attention", "to_zigzag"]
