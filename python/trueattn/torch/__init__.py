"""The PyTorch front."""

from trueattn.torch._attention import attention

__all__ = ["attention"]
