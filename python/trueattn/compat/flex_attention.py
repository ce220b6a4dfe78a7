"""`torch.nn.attention.flex_attention`, with nothing to compile and a backward pass on the CPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from trueattn._arguments import read_integer
from trueattn.compat._flex_blocks import from_kinds, to_mask_mod
from trueattn.compat._tensors import check_tensor, read_scale
from trueattn.compat._values import read_truth
from trueattn.torch import attention
from trueattn.torch._block_mask import tiled_block_mask
from trueattn.torch._conventions import heads_first
from trueattn.torch._distributed.dtensor import errors_reach_all_ranks
from trueattn.torch._functions.tracing import MaskMod, ScoreMod

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """What PyTorch's function of this name gives when compiled.

    Args:
        query: (B, H, T, D).
        key: (B or 1, G, S, D).
        value: (B or 1, G, S, E).
        score_mod: As in `trueattn.torch.attention`.
        block_mask: From either library's `create_block_mask`, or from `BlockMask.from_kv_blocks`.
        scale: 1 / sqrt(D) by default.
        enable_gqa: G may be a divisor of H.
        return_lse: Also return the LSE, (B, H, T).
        kernel_options: Never read: they tune PyTorch's kernels.
        return_aux: Also return an `AuxOutput`. `max_scores` is refused.
    """
    with errors_reach_all_ranks(query, key, value):
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            check_tensor(name, tensor, "(batch, heads, tokens, head size)", 4, 4)
        if not read_truth("enable_gqa", enable_gqa) and key.shape[1] != query.shape[1]:
            raise ValueError(
                f"key has {key.shape[1]} heads; expected query's {query.shape[1]}, or "
                "enable_gqa=True"
            )
        needs_lse = _needs_lse(read_truth("return_lse", return_lse), return_aux)
        results = attention(
            *[x.transpose(1, 2) for x in (query, key, value)],
            score_mod=score_mod,
            mask_mod=None if block_mask is None else to_mask_mod(block_mask, query, key),
            q_offset=0,
            scale=read_scale("scale", scale),
            return_lse=needs_lse,
        )
        out, lse = results if isinstance(results, tuple) else (results, None)
        out = heads_first(out, query)
        if return_aux is not None:
            return out, AuxOutput(lse=lse)
        return (out, lse) if needs_lse else out


def _needs_lse(return_lse: bool, return_aux: Any) -> bool:
    if return_aux is None:
        return return_lse
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux is {return_aux!r}; expected an AuxRequest")
    if return_lse:
        raise ValueError("return_lse and return_aux are both given; expected one of them")
    if return_aux.max_scores:
        raise NotImplementedError("return_aux asks for max_scores; expected only lse")
    return read_truth("return_aux.lse", return_aux.lse)


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """PyTorch's `BlockMask`, made with no Q_LEN x KV_LEN tensor.

    `B` or `H` may be None only if `mask_mod` does not depend on it. `_compile` and the two options
    for dq's order are never read: the gradients always repeat.
    """
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    sizes = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    rows, columns = (read_integer("BLOCK_SIZE", size) for size in sizes)
    if min(rows, columns) < 1:
        raise ValueError(f"BLOCK_SIZE is {BLOCK_SIZE}; expected 1 or more")
    blocks = tiled_block_mask(mask_mod, (B, H, Q_LEN, KV_LEN), (rows, columns), device)
    kinds = blocks.kinds.expand(1 if B is None else B, 1 if H is None else H, -1, -1)
    return from_kinds(kinds, mask_mod, blocks.shape[2:], blocks.tile, separate_full_blocks)
