"""Between PyTorch's `BlockMask`, which lists each row's tiles, and a table of their classes."""

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from trueattn._block_mask import FULL, HIDDEN, PARTIAL, BlockMask
from trueattn._expressions import arguments_read
from trueattn._operands import Op
from trueattn.torch._functions.tracing import MaskMod, trace_mask
from trueattn.torch._runtime import check_devices

# The tile of the mask that PyTorch makes for a call without one, which fits any lengths.
_ENDLESS = 1 << 30


def from_kinds(
    kinds: Tensor,
    mask_mod: MaskMod,
    lengths: tuple[int, int],
    tile: tuple[int, int],
    lists_full_tiles: bool,
) -> flex.BlockMask:
    is_full = (kinds == FULL) & lists_full_tiles
    # PyTorch's kernels check no bounds in a full tile.
    is_full[:, :, lengths[0] // tile[0] :] = False
    is_full[:, :, :, lengths[1] // tile[1] :] = False
    counts, indices = _listed((kinds != HIDDEN) & ~is_full)
    full = _listed(is_full) if lists_full_tiles else (None, None)
    return flex.BlockMask.from_kv_blocks(counts, indices, full[0], full[1], tile, mask_mod, lengths)


def _listed(members: Tensor) -> tuple[Tensor, Tensor]:
    order = members.int().argsort(dim=-1, descending=True, stable=True)
    return members.sum(-1, dtype=torch.int32).contiguous(), order.int().contiguous()


def to_mask_mod(blocks: flex.BlockMask | BlockMask, query: Tensor, key: Tensor) -> MaskMod:
    if isinstance(blocks, BlockMask):
        return blocks
    if not isinstance(blocks, flex.BlockMask):
        raise TypeError(
            f"block_mask is of type {type(blocks).__name__}; expected PyTorch's BlockMask"
        )
    tile, q_len, kv_len = blocks.BLOCK_SIZE, query.shape[2], key.shape[2]
    if tile[0] == _ENDLESS and tile[1] == _ENDLESS:
        return blocks.mask_mod
    check_devices([("query", query), ("block_mask", blocks.kv_indices)])
    if blocks.seq_lengths[0] != q_len or blocks.seq_lengths[1] != kv_len:
        raise ValueError(
            f"block_mask is for lengths {tuple(blocks.seq_lengths)}; expected {(q_len, kv_len)}"
        )
    kinds = _kinds_of(blocks, -(-kv_len // tile[1]))
    batch, heads = (_read_axis(blocks, kinds, query, axis) for axis in (0, 1))
    return BlockMask(blocks.mask_mod, kinds, (batch, heads, q_len, kv_len), tile)


def _kinds_of(blocks: flex.BlockMask, columns: int) -> Tensor:
    # A spare column takes what lies past the end of a list.
    kinds = blocks.kv_indices.new_zeros(*blocks.kv_indices.shape[:-1], columns + 1)
    for kind, counts, indices in (
        (PARTIAL, blocks.kv_num_blocks, blocks.kv_indices),
        (FULL, blocks.full_kv_num_blocks, blocks.full_kv_indices),
    ):
        if counts is not None and indices is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            kinds.scatter_(-1, indices.clamp(max=columns).where(is_listed, columns).long(), kind)
    return kinds[(None,) * (4 - kinds.ndim)]


def _read_axis(blocks: flex.BlockMask, kinds: Tensor, query: Tensor, axis: int) -> int | None:
    size, wanted = kinds.shape[axis], query.shape[axis]
    name, argument = (("batch entries", Op.BATCH), ("heads", Op.HEAD))[axis]
    if size == wanted:
        return None if size == 1 else size
    if size != 1:
        raise ValueError(f"block_mask is for {size} {name}; expected 1 or query's {wanted}")
    # PyTorch's eager and compiled results would differ here.
    if argument in arguments_read(trace_mask(blocks.mask_mod, query.device).words):
        raise ValueError(
            f"block_mask has one table for all {name}, but its mask_mod depends on them; expected"
            f" a block mask for {wanted}"
        )
    return None
