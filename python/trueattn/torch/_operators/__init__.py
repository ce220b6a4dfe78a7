"""Attention as PyTorch operators, from the caller's arguments to the kernels."""
