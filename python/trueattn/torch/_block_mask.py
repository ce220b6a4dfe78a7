"""The classes of a mask function's tiles."""

import torch

from trueattn._block_mask import TILE, BlockMask, classify, read_shape
from trueattn.torch._attention import attention
from trueattn.torch._functions.tracing import MaskMod, trace_mask


def block_mask(
    mask_mod: MaskMod,
    batch: int | None,
    heads: int | None,
    q_len: int,
    kv_len: int,
    *,
    device: torch.device | str | None = None,
) -> BlockMask:
    """Finds once which tiles `mask_mod` hides or shows whole. Pass the result as `mask_mod`.

    Make it anew when what `mask_mod` captures changes. Beyond these sizes, that decides alone.

    Args:
        mask_mod: As in `attention`.
        batch: The number of batch entries, or None if `mask_mod` does not depend on b.
        heads: The same for the query heads.
        q_len: The queries' positions are 0 to `q_len` - 1.
        kv_len: The number of keys.
        device: That of the calls. By default that of the captured tensors, else PyTorch's default.
    """
    return tiled_block_mask(mask_mod, (batch, heads, q_len, kv_len), TILE, device)


def tiled_block_mask(
    mask_mod: MaskMod,
    sizes: tuple[int | None, int | None, int, int],
    tile: tuple[int, int],
    device: torch.device | str | None,
) -> BlockMask:
    trace = trace_mask(mask_mod, device)
    shape = read_shape(trace.words, *sizes)
    if device is None:
        device = next((x.device for tables in trace.tables for x in tables if x.ndim), None)
    with torch.no_grad():
        kinds = classify(torch, attention, mask_mod, shape, tile, device=device)
    return BlockMask(mask_mod, kinds, shape, tile)
