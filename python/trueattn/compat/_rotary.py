"""The rotary embedding of `flash_attn_with_kvcache`."""

from typing import Any

import torch
from torch import Tensor

from trueattn.compat._tensors import check_tensor
from trueattn.torch._conventions import score_dtype
from trueattn.torch._runtime import check_devices


def check_tables(cos: Any, sin: Any, q: Tensor) -> None:
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        check_tensor(name, table, "(positions, rotated size / 2)", 2, 2)
        check_devices([("q", q), (name, table)])
        if not table.is_floating_point():
            raise TypeError(f"{name} has type {table.dtype}; expected a float type")
    if sin.shape != cos.shape:
        raise ValueError(
            f"rotary_sin has shape {tuple(sin.shape)}; expected rotary_cos's {tuple(cos.shape)}"
        )
    if cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; expected at least one position, and at most "
            f"half of the head size {q.shape[-1]} in each"
        )


def rotate(x: Tensor, positions: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns pairs of the first features of x, (B, L, H, D), and rounds once.

    `positions` is (B, L or 1).
    """
    half, wide = cos.shape[1], score_dtype(x)
    cos, sin = (table[positions].to(wide)[:, :, None] for table in (cos, sin))
    head = x[..., : 2 * half].to(wide)
    a, b = (
        (head[..., ::2], head[..., 1::2]) if interleaved else (head[..., :half], head[..., half:])
    )
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return torch.cat([turned.flatten(-2).to(x.dtype), x[..., 2 * half :]], -1)
