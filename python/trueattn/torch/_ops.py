"""PyTorch's spelling of the operations that code shared with JAX needs."""

import torch

from trueattn._arrays import ArrayOps

ARRAY_OPS = ArrayOps(
    xp=torch,
    cast=lambda tensor, dtype: tensor.to(dtype),
    round=lambda tensor, dtype: tensor.to(dtype).to(tensor.dtype),
    detach=lambda tensor: tensor.detach(),
    arange=lambda count, like: torch.arange(count, device=like.device),
    pad=lambda tensor, axis, count: torch.nn.functional.pad(
        tensor, (0, 0) * (-1 - axis) + (0, count)
    ),
)
